import { SLOT_COUNT } from "../../backend/slot.ts";
import type { DatabaseNames } from "../../keyspace/mapping.ts";
import type { Frame } from "../../resp/frame.ts";
import type { Outbox } from "../../resp/outbox.ts";
import { appendPrefixed } from "../request.ts";

/** The end of a chain. */
export const NONE = -1;
const NOT_FIRST = -2;

// The cells of each key. It lies in the request from START to END, and its header begins at HEADER.
const SLOT = 0;
const NEXT_IN_SLOT = 1;
const NEXT_SLOT = 2;
const HEADER = 3;
const START = 4;
const END = 5;
const CELLS = 6;

/** For a key that is alone in its slot. It costs the shard less than MGET does. */
const GET = Buffer.from("*2\r\n$3\r\nGET\r\n");
const mgetHead = (count: number): Buffer => Buffer.from(`*${count + 1}\r\n$4\r\nMGET\r\n`);
const mgetHeads = Array.from({ length: 17 }, (_, count) => mgetHead(count));

/** Groups one frame's keys by open addressing: each cell is one more than the last key so far of a slot. */
const lastOfSlot = new Int32Array(SLOT_COUNT);

/**
 * The keys of one MGET, by their index. The keys of a slot are chained, and the first stands for the slot.
 * The slots of a node can be chained too.
 */
export class Keys {
  count = 0;
  #table = new Int32Array(0);
  /** Some key's stored name differs from the client's. */
  #prefixed = false;

  group(names: DatabaseNames, frame: Frame): void {
    const { bytes, offsets } = frame;
    const count = frame.count - 1;
    if (count * CELLS > this.#table.length) this.#table = new Int32Array(count * CELLS);
    const table = this.#table;
    // Only as much as the keys need is touched, so that it stays in the processor's cache.
    const mask = Math.min(SLOT_COUNT, 8 << (31 - Math.clz32(frame.count))) - 1;
    for (let cell = 0; cell <= mask; cell++) lastOfSlot[cell] = 0;
    let prefixed = false;
    for (let key = 0; key < count; key++) {
      const start = offsets[2 * key + 2];
      const end = offsets[2 * key + 3];
      const prefix = names.prefixOfBytes(bytes, start, end);
      const slot = names.slotOfBytes(prefix, bytes, start, end);
      if (prefix !== null) prefixed = true;
      let cell = slot & mask;
      while (lastOfSlot[cell] !== 0 && table[(lastOfSlot[cell] - 1) * CELLS + SLOT] !== slot) cell = (cell + 1) & mask;
      const previous = lastOfSlot[cell] - 1;
      if (previous !== NONE) table[previous * CELLS + NEXT_IN_SLOT] = key;
      table[key * CELLS + SLOT] = slot;
      table[key * CELLS + NEXT_IN_SLOT] = NONE;
      table[key * CELLS + NEXT_SLOT] = previous === NONE ? NONE : NOT_FIRST;
      table[key * CELLS + HEADER] = offsets[2 * key + 1] + 2;
      table[key * CELLS + START] = start;
      table[key * CELLS + END] = end;
      lastOfSlot[cell] = key + 1;
    }
    this.count = count;
    this.#prefixed = prefixed;
  }

  slotOf(key: number): number {
    return this.#table[key * CELLS + SLOT];
  }

  isFirst(key: number): boolean {
    return this.#table[key * CELLS + NEXT_SLOT] !== NOT_FIRST;
  }

  nextInSlot(key: number): number {
    return this.#table[key * CELLS + NEXT_IN_SLOT];
  }

  nextSlot(first: number): number {
    return this.#table[first * CELLS + NEXT_SLOT];
  }

  chain(first: number, next: number): void {
    this.#table[first * CELLS + NEXT_SLOT] = next;
  }

  countInSlot(first: number): number {
    let count = 0;
    for (let key = first; key !== NONE; key = this.nextInSlot(key)) count++;
    return count;
  }

  /** `request` holds the frame that was grouped. */
  namesInSlot(first: number, request: Buffer): string[] {
    const names: string[] = [];
    for (let key = first; key !== NONE; key = this.nextInSlot(key)) {
      names.push(request.toString("latin1", this.#table[key * CELLS + START], this.#table[key * CELLS + END]));
    }
    return names;
  }

  /** Writes one command for each slot of the chain. */
  writeCommands(outbox: Outbox, chain: number, request: Buffer, names: DatabaseNames): void {
    const table = this.#table;
    for (let first = chain; first !== NONE; first = table[first * CELLS + NEXT_SLOT]) {
      const count = table[first * CELLS + NEXT_IN_SLOT] === NONE ? 1 : this.countInSlot(first);
      const head = count === 1 ? GET : (mgetHeads[count] ?? mgetHead(count));
      outbox.append(head, 0, head.length);
      for (let key = first; key !== NONE; key = table[key * CELLS + NEXT_IN_SLOT]) {
        const start = table[key * CELLS + START];
        const end = table[key * CELLS + END];
        const prefix = this.#prefixed ? names.prefixOfBytes(request, start, end) : null;
        if (prefix === null) outbox.append(request, table[key * CELLS + HEADER], end + 2);
        else appendPrefixed(outbox, prefix, request, start, end, end + 2);
      }
    }
  }
}
