// How the replies of a split command's slots become one.
import type { Chunk } from "../../resp/chunk.ts";
import { BY_REFERENCE, type Sink } from "../../resp/outbox.ts";
import { integer, OK } from "../../resp/replies.ts";
import { Reply } from "../../resp/reply.ts";
import { arrayHeaderEnd, INCOMPLETE, plainValueEnd } from "../../resp/reply-reader.ts";
import { headerOfArray, NONE, type SlotGroups } from "./groups.ts";

const ZERO = 0x30;
const NONE_FOUND = Buffer.from(":0\r\n").readInt32LE();
const ONE_BIT = 1 << 8;

/** It is used for one command after another. */
export abstract class Merge {
  /** Whether `take` has to be told the slot. */
  readonly needsSlots: boolean = false;

  constructor(readonly groups: SlotGroups) {}

  begin(): void {}

  /** The next replies lie in `bytes`. Their `chunk` stays as it is only while somebody holds it. */
  readFrom(_bytes: Buffer, _chunk: Chunk | null): void {}

  /** Takes the reply for the slot of `first`. Returns where it ends, or INCOMPLETE if it is an error or not all there. */
  take(_first: number, bytes: Buffer, start: number, end: number): number {
    return plainValueEnd(bytes, start, end);
  }

  /** The reply's start. Its size includes what `writeRest` adds. */
  abstract reply(): Reply;

  writeRest(_sink: Sink): void {}
}

export class AllOk extends Merge {
  reply(): Reply {
    return OK;
  }
}

export class Sum extends Merge {
  #total = 0;

  override begin(): void {
    this.#total = 0;
  }

  override take(_first: number, bytes: Buffer, start: number, end: number): number {
    // A slot mostly has one key, so the reply is :0 or :1.
    const word = start + 4 <= end ? bytes.readInt32LE(start) : 0;
    if ((word & ~ONE_BIT) === NONE_FOUND) {
      this.#total += (word & ONE_BIT) >> 8;
      return start + 4;
    }
    const next = plainValueEnd(bytes, start, end);
    let count = 0;
    for (let at = start + 1; at < next - 2; at++) count = count * 10 + bytes[at] - ZERO;
    this.#total += count;
    return next;
  }

  reply(): Reply {
    return integer(this.#total);
  }
}

// The cells of each value. It lies from START to END in the source with the index SOURCE.
const SOURCE = 0;
const START = 1;
const END = 2;
const CELLS = 3;

/** One value for each key. They stay where they were read until they are written out. */
export class InKeyOrder extends Merge {
  override readonly needsSlots = true;
  #table = new Int32Array(0);
  #size = 0;
  readonly #sources: Buffer[] = [];
  readonly #held: Chunk[] = [];

  override begin(): void {
    const cells = this.groups.keyCount * CELLS;
    if (cells > this.#table.length) this.#table = new Int32Array(cells);
    this.#size = 0;
  }

  override readFrom(bytes: Buffer, chunk: Chunk | null): void {
    const sources = this.#sources;
    if (sources.length > 0 && sources[sources.length - 1] === bytes) return;
    sources.push(bytes);
    if (chunk !== null) this.#held.push(chunk.hold());
  }

  override take(first: number, bytes: Buffer, start: number, end: number): number {
    const next = this.groups.isLone(first)
      ? this.#takeValue(first, bytes, start, end)
      : this.#takeArray(first, bytes, start, end);
    if (next !== INCOMPLETE) this.#size += next - this.#table[first * CELLS + START];
    return next;
  }

  #takeArray(first: number, bytes: Buffer, start: number, end: number): number {
    const { groups } = this;
    let at = arrayHeaderEnd(bytes, start, end, groups.countInSlot(first));
    for (let key = first; key !== NONE && at !== INCOMPLETE; key = groups.nextInSlot(key))
      at = this.#takeValue(key, bytes, at, end);
    return at;
  }

  #takeValue(key: number, bytes: Buffer, start: number, end: number): number {
    const table = this.#table;
    const next = plainValueEnd(bytes, start, end);
    table[key * CELLS + SOURCE] = this.#sources.length - 1;
    table[key * CELLS + START] = start;
    table[key * CELLS + END] = next;
    return next;
  }

  reply(): Reply {
    const header = headerOfArray(this.groups.keyCount);
    return new Reply(header, 0, header.length, null, header.length + this.#size);
  }

  override writeRest(sink: Sink): void {
    const table = this.#table;
    const sources = this.#sources;
    const last = this.groups.keyCount * CELLS;
    let large = false;
    for (let at = 0; at < last; ) {
      const source = table[at + SOURCE];
      const start = table[at + START];
      let end = start;
      // Neighbours that came from one node lie side by side, and are copied together.
      for (; at < last && table[at + SOURCE] === source && table[at + START] === end; at += CELLS)
        end = table[at + END];
      sink.append(sources[source], start, end);
      if (end - start >= BY_REFERENCE) large = true;
    }
    // A large value is not copied, and still needs its read.
    for (let chunk = this.#held.pop(); chunk !== undefined; chunk = this.#held.pop()) if (!large) chunk.release();
    while (sources.length > 0) sources.pop();
  }
}
