// The proxy with one addition: on SIGUSR2 each thread collects its garbage and prints what is left, in bytes.
import { heapStats } from "bun:jsc";
import { writeSync } from "node:fs";
import { isMainThread } from "node:worker_threads";

const SMALL_BLOCK = 1024;

/** Of the whole process, used or not. Garbage hardly moves this, so it shows a creep that the resident size hides. */
function pagesOfSmallBlocks() {
  return heapStats({ dump: true })
    .mimallocDump.heaps.flatMap(({ pages }) => pages)
    .filter((page) => page.block_size <= SMALL_BLOCK)
    .reduce((sum, page) => sum + page.block_size * page.reserved, 0);
}

function collect() {
  Bun.gc(true);
  writeSync(1, `${JSON.stringify({ heap: heapStats().heapSize, pages: isMainThread ? pagesOfSmallBlocks() : 0 })}\n`);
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
