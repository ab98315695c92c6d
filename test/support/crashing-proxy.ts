// The proxy with one scripted fault: when the file named in CRASH_FILE appears, one worker takes it and throws.
import { existsSync, rmSync } from "node:fs";
import { isMainThread, workerData } from "node:worker_threads";

if (!isMainThread && workerData === 0) {
  setInterval(() => {
    if (!existsSync(process.env.CRASH_FILE)) return;
    rmSync(process.env.CRASH_FILE);
    throw new Error("scripted crash");
  }, 10);
}
await import("../../src/main.ts");
