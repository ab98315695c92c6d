// The proxy with one addition: on SIGUSR2 each thread collects its garbage and prints the bytes that are left.
import { heapStats } from "bun:jsc";
import { writeSync } from "node:fs";
import { isMainThread } from "node:worker_threads";

function collect() {
  Bun.gc(true);
  writeSync(1, `${heapStats().heapSize}\n`);
}

const channel = new BroadcastChannel("collect");
channel.onmessage = collect;
if (isMainThread) {
  process.on("SIGUSR2", () => {
    channel.postMessage(null);
    collect();
  });
}
await import("../../src/main.ts");
