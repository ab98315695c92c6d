import { type ChildProcess, type SpawnOptions, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

/** Its input ends when the owner closes it or dies, so it cleans up even after a SIGKILL. */
const REAPER = `trap "" TERM; read _; cd "$1" && for file in *.pid; do kill -9 "\${file%.pid}"; done; rm -rf "$1"`;

/** A temporary folder and the processes that work in it. Neither outlives this process. */
export class Sandbox {
  readonly folder = mkdtempSync(join(tmpdir(), "slotless-"));
  readonly #children = new Set<ChildProcess>();
  readonly #reaper = spawn("/bin/sh", ["-c", REAPER, "reaper", this.folder], {
    detached: true,
    stdio: ["pipe", "ignore", "ignore"],
  });
  #stopped = false;

  /** The child gets its own session, so that Ctrl-C reaches only the owner, which stops things in order. */
  spawn(program: string, args: string[], options: SpawnOptions = {}): ChildProcess {
    if (this.#stopped) throw new Error(`cannot start ${program}: already stopping`);
    const child = spawn(program, args, { cwd: this.folder, detached: true, ...options });
    if (child.pid === undefined) return child;
    const pidFile = join(this.folder, `${child.pid}.pid`);
    writeFileSync(pidFile, "");
    this.#children.add(child);
    child.once("exit", () => {
      this.#children.delete(child);
      rmSync(pidFile, { force: true });
    });
    return child;
  }

  async stop(): Promise<void> {
    this.#stopped = true;
    await Promise.all([...this.#children].map((child) => endProcess(child, "SIGKILL")));
    if (!isRunning(this.#reaper)) return;
    this.#reaper.stdin.end();
    await once(this.#reaper, "exit");
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop();
  }
}

export function isRunning(child: ChildProcess): boolean {
  return child.pid !== undefined && child.exitCode === null && child.signalCode === null;
}

export async function endProcess(child: ChildProcess, signal: NodeJS.Signals): Promise<void> {
  if (!isRunning(child)) return;
  child.kill(signal);
  await once(child, "exit");
}
