import { dlopen } from "bun:ffi";
import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";

const libc = dlopen("libc.so.6", {
  clock_getcpuclockid: { args: ["i32", "ptr"], returns: "i32" },
  clock_gettime: { args: ["i32", "ptr"], returns: "i32" },
}).symbols;

/** User and system time of all threads. Unlike /proc's figures it is in nanoseconds and keeps threads that have ended. */
export function cpuSeconds(pids: number[]): number {
  const clock = new Int32Array(1);
  const time = new BigInt64Array(2);
  let total = 0;
  for (const pid of pids) {
    if (libc.clock_getcpuclockid(pid, clock) !== 0 || libc.clock_gettime(clock[0], time) !== 0) {
      throw new Error(`process ${pid} has ended`);
    }
    total += Number(time[0]) + Number(time[1]) / 1e9;
  }
  return total;
}

/** Of `cpuSeconds`: the time in the kernel, to a hundredth of a second, and that of Bun's compiler and collector threads. */
export function cpuProfile(pids: number[]): { kernel: number; engine: number } {
  let kernel = 0;
  let engine = cpuSeconds(pids);
  for (const pid of pids) {
    kernel += Number(readFileSync(`/proc/${pid}/stat`, "utf8").split(") ")[1].split(" ")[12]) / 100;
    // The engine's threads come and go, so the others are counted.
    for (const thread of readdirSync(`/proc/${pid}/task`)) {
      const isOwn = Number(thread) === pid || readIfThere(`/proc/${pid}/task/${thread}/comm`) === "Worker\n";
      if (isOwn) engine -= Number.parseInt(readFileSync(`/proc/${pid}/task/${thread}/schedstat`, "utf8"), 10) / 1e9;
    }
  }
  return { kernel, engine };
}

/** Null if its process or thread has ended since it was listed. */
function readIfThere(path: string): string | null {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return null;
  }
}

function status(pid: number, field: string): string {
  const value = readFileSync(`/proc/${pid}/status`, "utf8").match(new RegExp(`^${field}:\\s*(\\S+)`, "m"))?.[1];
  if (value === undefined) throw new Error(`process ${pid} has no ${field}`);
  return value;
}

function megabytes(pids: number[], field: string): number {
  return pids.reduce((total, pid) => total + (Number(status(pid, field)) * 1024) / 1e6, 0);
}

export const residentMegabytes = (pids: number[]): number => megabytes(pids, "VmRSS");
export const peakMegabytes = (pids: number[]): number => megabytes(pids, "VmHWM");

export function forgetPeak(pids: number[]): void {
  for (const pid of pids) writeFileSync(`/proc/${pid}/clear_refs`, "5");
}

/** A proxy behind a wrapper script is a child of the process that was started, so the whole group is measured. */
export function groupMembers(leader: number): number[] {
  const groupOf = (pid: number) => Number(readIfThere(`/proc/${pid}/status`)?.match(/^NSpgid:\s*(\d+)/m)?.[1]);
  return readdirSync("/proc")
    .map(Number)
    .filter((pid) => pid > 0 && groupOf(pid) === leader);
}

export const allowedCores = status(process.pid, "Cpus_allowed_list");

/** Everything that this process starts afterwards inherits the cores. */
export function confineTo(cores: string): void {
  execFileSync("taskset", ["--all-tasks", "--cpu-list", "--pid", cores, String(process.pid)]);
}

const running = new Set<number>();

function killGroup(leader: number): void {
  if (groupMembers(leader).length > 0) process.kill(-leader, "SIGKILL");
  running.delete(leader);
}

process.on("exit", () => running.forEach(killGroup));

export interface Child extends AsyncDisposable {
  pid: number;
  exited: Promise<number>;
  ended(): boolean;
  /** The end of what it wrote to both streams. */
  output(): Promise<string>;
}

export function start(command: string[], input?: string): Child {
  const stdin = input === undefined ? "ignore" : Buffer.from(input);
  const child = Bun.spawn(command, { detached: true, stdin, stdout: "pipe", stderr: "pipe" });
  running.add(child.pid);
  const streams = Promise.all([child.stdout.text(), child.stderr.text()]);
  return {
    pid: child.pid,
    exited: child.exited,
    ended: () => child.exitCode !== null || child.signalCode !== null,
    output: async () => (await streams).map((text) => text.slice(-4000)).join(""),
    async [Symbol.asyncDispose]() {
      killGroup(child.pid);
      await child.exited;
    },
  };
}
