import type { ChildProcess } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync } from "node:fs";
import { join, resolve } from "node:path";
import { Redis } from "ioredis";
import { freePort } from "./free-port.ts";
import { endProcess, isRunning, type Sandbox } from "./sandbox.ts";
import { until } from "./until.ts";

const DEFAULTS = {
  bind: "127.0.0.1",
  save: "",
  "repl-diskless-sync-delay": "0",
  "repl-diskless-load": "swapdb",
  // The server notices the end of a full sync only on its timer.
  hz: "50",
};

export function findServer(): string {
  const named = process.env.REDIS_SERVER;
  const found = named ? Bun.which(named) : (Bun.which("redis-server") ?? Bun.which("valkey-server"));
  if (found) return resolve(found);
  throw new Error(
    named
      ? `REDIS_SERVER names ${JSON.stringify(named)}, which is not a program`
      : "found no redis-server or valkey-server on PATH: install one (7.0 or later), or name it in REDIS_SERVER",
  );
}

export function asArguments(settings: Record<string, string | number>): string[] {
  return Object.entries(settings).flatMap(([name, value]) => [`--${name}`, String(value)]);
}

/** One throwaway Redis or Valkey process on loopback. */
export class LocalServer {
  readonly host = "127.0.0.1";
  readonly folder: string;
  port = 0;
  /** Zero outside cluster mode. */
  busPort = 0;
  log = "";
  readonly #sandbox: Sandbox;
  readonly #program: string;
  #process: ChildProcess | undefined;

  constructor(sandbox: Sandbox, program: string) {
    this.#sandbox = sandbox;
    this.#program = program;
    this.folder = mkdtempSync(join(sandbox.folder, "node-"));
  }

  /** The port on which other servers reach this one. */
  get peerPort(): number {
    return this.port;
  }

  get running(): boolean {
    return this.#process !== undefined && isRunning(this.#process);
  }

  async start(): Promise<void> {
    this.port ||= await freePort();
    const child = this.#sandbox.spawn(this.#program, this.arguments(), { cwd: this.folder });
    this.#process = child;
    this.log = "";
    for (const output of [child.stdout, child.stderr]) output?.on("data", (text) => (this.log += text));
    await once(child, "spawn");
    let closed = false;
    child.once("close", () => (closed = true));
    await until(() => closed || /Ready to accept connections|Sentinel ID is/.test(this.log), {
      what: `${this.#program} to start`,
    });
    if (closed) throw new Error(`${this.#program} stopped while starting:\n${this.log}`);
  }

  protected arguments(): string[] {
    const cluster = {
      "cluster-enabled": "yes",
      "cluster-port": this.busPort,
      // Otherwise one dead shard takes the others with it.
      "cluster-require-full-coverage": "no",
      "cluster-allow-replica-migration": "no",
    };
    return asArguments({ ...DEFAULTS, port: this.port, ...(this.busPort ? cluster : {}) });
  }

  async call(command: string, ...args: (string | number)[]): Promise<unknown> {
    const redis = new Redis(this.port, this.host, { retryStrategy: null, enableReadyCheck: false, protocol: 2 });
    // The call below rejects with the same cause.
    redis.on("error", () => {});
    try {
      return await redis.call(command, ...args);
    } finally {
      redis.disconnect();
    }
  }

  signal(signal: NodeJS.Signals): void {
    this.#process?.kill(signal);
  }

  async kill(signal: NodeJS.Signals = "SIGKILL"): Promise<void> {
    if (this.#process) await endProcess(this.#process, signal);
  }
}
