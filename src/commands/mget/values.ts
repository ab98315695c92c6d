import type { Chunk } from "../../resp/chunk.ts";
import { BY_REFERENCE, type Outbox } from "../../resp/outbox.ts";

// The cells of each value. It lies from START to END in the source with the index SOURCE.
const SOURCE = 0;
const START = 1;
const END = 2;
const CELLS = 3;

/** The values of one MGET, by their key's index, where they were read. */
export class Values {
  #table = new Int32Array(0);
  #count = 0;
  readonly #sources: Buffer[] = [];
  readonly #held: Chunk[] = [];

  expect(count: number): void {
    if (count * CELLS > this.#table.length) this.#table = new Int32Array(count * CELLS);
    this.#count = count;
  }

  /** Returns the source's index. It takes over a hold on `chunk`, of which one is enough. */
  addSource(bytes: Buffer, chunk: Chunk | null): number {
    const sources = this.#sources;
    const held = this.#held;
    if (held.length > 0 && held[held.length - 1] === chunk) chunk.release();
    else if (chunk !== null) held.push(chunk);
    if (sources.length === 0 || sources[sources.length - 1] !== bytes) sources.push(bytes);
    return sources.length - 1;
  }

  set(key: number, source: number, start: number, end: number): void {
    const table = this.#table;
    table[key * CELLS + SOURCE] = source;
    table[key * CELLS + START] = start;
    table[key * CELLS + END] = end;
  }

  /** Writes all, and forgets them. */
  writeTo(outbox: Outbox): void {
    const table = this.#table;
    const sources = this.#sources;
    const last = this.#count * CELLS;
    let large = false;
    for (let at = 0; at < last; ) {
      const source = table[at + SOURCE];
      const start = table[at + START];
      let end = start;
      // Neighbours that came from one node lie side by side, and are copied together.
      for (; at < last && table[at + SOURCE] === source && table[at + START] === end; at += CELLS)
        end = table[at + END];
      outbox.append(sources[source], start, end);
      if (end - start >= BY_REFERENCE) large = true;
    }
    // A large value is not copied, and still needs its read.
    for (let chunk = this.#held.pop(); chunk !== undefined; chunk = this.#held.pop()) if (!large) chunk.release();
    while (sources.length > 0) sources.pop();
  }
}
