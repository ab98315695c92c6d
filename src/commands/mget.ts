// MGET from the frame's bytes, with no string or object for each key. It is only a shortcut: at the first redirect or
// failure it asks for the missing values by the plan in split.ts, which knows how to wait and follow.
import { BLOCK, Call, NO_SLOT } from "../backend/call.ts";
import type { SharedLink } from "../backend/shared-link.ts";
import { SLOT_COUNT } from "../backend/slot.ts";
import { Count } from "../metrics/counters.ts";
import type { Chunk } from "../resp/chunk.ts";
import { Frame, NO_BYTES } from "../resp/frame.ts";
import { BY_REFERENCE, type Outbox } from "../resp/outbox.ts";
import { encoded, nil } from "../resp/replies.ts";
import { Reply } from "../resp/reply.ts";
import { MAX_COUNT } from "../resp/request-reader.ts";
import type { Command } from "./command.ts";
import { perform } from "./execute.ts";
import { Invocation } from "./invocation.ts";
import { appendPrefixed, type Request } from "./request.ts";
import type { Session } from "./session.ts";

/** For a key that is alone in its slot. It costs the shard less than MGET does. */
const GET = Buffer.from("*2\r\n$3\r\nGET\r\n");
const MINUS = 0x2d;
const NONE = -1;

/** Each key has these cells in a gather's table. The keys of a slot are chained, and so are the slots of a node. */
const [SLOT, NEXT_IN_SLOT, NEXT_SLOT, VALUE_START, VALUE_END, CELLS] = [0, 1, 2, 3, 4, 5];

/** Groups one frame's keys by open addressing: each cell is one more than the last key so far of a slot. */
const lastOfSlot = new Int32Array(SLOT_COUNT);
const arrayHeaders = Array.from({ length: 257 }, (_, count) => encoded(`*${count}\r\n`));

const POOLED_KEYS = 256;
const POOL_SIZE = 1024;
const pool: Gather[] = [];

/** One command for each slot that a node owns, written and answered as one call. */
class Batch extends Call {
  declare readonly gather: Gather;
  declare link: SharedLink | null;
  /** The first key of the slot whose reply comes next, and that of the last slot. */
  declare awaited: number;
  declare last: number;

  constructor(gather: Gather) {
    super(null, NO_SLOT, 0, BLOCK);
    this.spare = Reply.of(NO_BYTES);
    this.gather = gather;
    this.link = null;
    this.awaited = NONE;
    this.last = NONE;
  }

  writeTo(outbox: Outbox): void {
    this.gather.writeCommands(outbox, this.awaited);
  }

  absorb(reply: Reply): boolean {
    if (this.awaited === this.last) return false;
    this.awaited = this.gather.take(this.awaited, reply);
    return true;
  }

  /** The last reply, or an error in the place of all that are missing. */
  onReply(reply: Reply): void {
    this.gather.take(this.awaited, reply);
    this.link = null;
    (this.spare as Reply).bytes = NO_BYTES;
    this.gather.onBatchDone();
  }
}

export class Gather {
  #table = new Int32Array(0);
  /** By key: the bytes that hold its value, or NO_BYTES until that has come. */
  #sources: Buffer[] = [];
  /** The reads that the values lie in. */
  readonly #held: Chunk[] = [];
  /** The node's own reply, when one command asked for every key. */
  #whole: Reply | null = null;
  /** By shard. */
  readonly #batches: (Batch | undefined)[] = [];
  #keyCount = 0;
  #slotCount = 0;
  #owed = 0;
  #size = 0;
  #failed = false;
  #frame: Frame | null = null;
  #request: Request | null = null;

  /** Groups the frame's keys by slot. `send` must follow before another frame is parsed. */
  static of(session: Pick<Session, "names">, frame: Frame): Gather {
    const gather = pool.pop() ?? new Gather();
    gather.#group(session, frame);
    return gather;
  }

  #group({ names }: Pick<Session, "names">, frame: Frame): void {
    const { bytes, offsets } = frame;
    const keyCount = frame.count - 1;
    if (keyCount > this.#sources.length) {
      this.#table = new Int32Array(keyCount * CELLS);
      this.#sources = new Array(keyCount).fill(NO_BYTES);
    }
    const table = this.#table;
    // Only as much as the keys need is touched, so that it stays in the processor's cache.
    const mask = Math.min(SLOT_COUNT, 4 << (31 - Math.clz32(frame.count))) - 1;
    for (let cell = 0; cell <= mask; cell++) lastOfSlot[cell] = 0;
    for (let key = 0; key < keyCount; key++) {
      const start = offsets[2 * key + 2];
      const end = offsets[2 * key + 3];
      const slot = names.slotOfBytes(names.prefixOfBytes(bytes, start, end), bytes, start, end);
      let cell = slot & mask;
      while (lastOfSlot[cell] !== 0 && table[(lastOfSlot[cell] - 1) * CELLS + SLOT] !== slot) cell = (cell + 1) & mask;
      const previous = lastOfSlot[cell] - 1;
      if (previous !== NONE) table[previous * CELLS + NEXT_IN_SLOT] = key;
      table[key * CELLS + SLOT] = slot;
      table[key * CELLS + NEXT_IN_SLOT] = NONE;
      // Until the slots are chained, this marks the keys that are not the first of theirs.
      table[key * CELLS + NEXT_SLOT] = previous;
      lastOfSlot[cell] = key + 1;
    }
    this.#keyCount = keyCount;
    this.#frame = frame;
  }

  /** It passes no slot fence, so the client must have no write in flight, and its next write waits. */
  send(request: Request): void {
    const session = request.origin;
    this.#request = request;
    this.#size = this.#owed = this.#slotCount = 0;
    this.#failed = !this.#assign(session);
    session.readAside();
    const batches = this.#batches;
    for (let shard = 0; shard < batches.length; shard++) {
      const batch = batches[shard];
      if (batch === undefined || batch.link === null) continue;
      if (this.#failed) batch.link = null;
      else batch.link.send(batch);
    }
    if (this.#failed) this.#askForMissing(request);
  }

  /** Returns false when a node cannot be asked now. */
  #assign({ proxy, lane }: Session): boolean {
    const table = this.#table;
    for (let key = 0; key < this.#keyCount; key++) {
      if (table[key * CELLS + NEXT_SLOT] !== NONE) continue;
      const node = proxy.backend.ownerOf(table[key * CELLS + SLOT]);
      if (node === null) return false;
      const batch = this.#batches[node.shard.index] ?? this.#addBatch(node.shard.index);
      if (batch.link === null) {
        batch.link = node.link(lane);
        batch.awaited = key;
        this.#owed++;
        if (batch.link.downSince !== 0 || node.unavailableSince !== 0) return false;
      } else {
        table[batch.last * CELLS + NEXT_SLOT] = key;
      }
      batch.last = key;
      this.#slotCount++;
    }
    return true;
  }

  #addBatch(shard: number): Batch {
    const batch = new Batch(this);
    this.#batches[shard] = batch;
    return batch;
  }

  writeCommands(outbox: Outbox, firstKey: number): void {
    const table = this.#table;
    const { bytes, offsets } = this.#frame as Frame;
    const { names } = (this.#request as Request).origin;
    for (let first = firstKey; first !== NONE; first = table[first * CELLS + NEXT_SLOT]) {
      let count = 0;
      for (let key = first; key !== NONE; key = table[key * CELLS + NEXT_IN_SLOT]) count++;
      const head = count === 1 ? GET : Buffer.from(`*${count + 1}\r\n$4\r\nMGET\r\n`);
      outbox.append(head, 0, head.length);
      for (let key = first; key !== NONE; key = table[key * CELLS + NEXT_IN_SLOT]) {
        const start = offsets[2 * key + 2];
        const end = offsets[2 * key + 3];
        const prefix = names.prefixOfBytes(bytes, start, end);
        if (prefix === null) outbox.append(bytes, offsets[2 * key + 1] + 2, end + 2);
        else appendPrefixed(outbox, prefix, bytes, start, end, end + 2);
      }
    }
  }

  /** Takes the reply for the slot whose first key is `first`, and returns that of the node's next slot. */
  take(first: number, reply: Reply): number {
    const table = this.#table;
    const alone = table[first * CELLS + NEXT_IN_SLOT] === NONE;
    if (reply.bytes[reply.start] === MINUS) {
      // MGET gives nil where GET complains of the type.
      if (alone && reply.text.startsWith("WRONGTYPE"))
        this.#keep(first, nil((this.#request as Request).origin.protocol));
      else this.#failed = true;
    } else if (alone) {
      this.#keep(first, reply.rest === null ? reply : reply.detach());
      this.#hold(reply);
    } else if (this.#slotCount === 1) {
      this.#whole = Reply.joined(reply, []);
    } else {
      let key = first;
      for (const value of reply.elements()) {
        this.#keep(key, value);
        key = table[key * CELLS + NEXT_IN_SLOT];
      }
      this.#hold(reply);
    }
    return table[first * CELLS + NEXT_SLOT];
  }

  /** Takes over the reply's hold on its read. One hold for each read is enough. */
  #hold({ chunk }: Reply): void {
    const held = this.#held;
    if (held.length > 0 && held[held.length - 1] === chunk) chunk.release();
    else held.push(chunk as Chunk);
  }

  #keep(key: number, value: Reply): void {
    this.#sources[key] = value.bytes;
    this.#table[key * CELLS + VALUE_START] = value.start;
    this.#table[key * CELLS + VALUE_END] = value.end;
    this.#size += value.size;
  }

  onBatchDone(): void {
    if (--this.#owed > 0) return;
    const request = this.#request as Request;
    if (this.#failed) return this.#askForMissing(request);
    if (this.#whole !== null) {
      const whole = this.#whole;
      this.recycle();
      return request.onReply(whole);
    }
    if (this.#slotCount > 1) request.origin.proxy.counters.add(Count.splits_total);
    this.#answer(request);
  }

  #answer(request: Request): void {
    const header = arrayHeaders[this.#keyCount] ?? encoded(`*${this.#keyCount}\r\n`);
    request.tail = this;
    request.onReply(new Reply(header.bytes, header.start, header.end, null, header.size + this.#size));
  }

  /** Writes the values behind the array's header. That is its last use. */
  writeTo(outbox: Outbox): void {
    const table = this.#table;
    const sources = this.#sources;
    let large = false;
    for (let key = 0; key < this.#keyCount; key++) {
      const start = table[key * CELLS + VALUE_START];
      const end = table[key * CELLS + VALUE_END];
      outbox.append(sources[key], start, end);
      if (end - start >= BY_REFERENCE) large = true;
      sources[key] = NO_BYTES;
    }
    // A large value is not copied, and still needs its read.
    for (let chunk = this.#held.pop(); chunk !== undefined; chunk = this.#held.pop()) if (!large) chunk.release();
    this.recycle();
  }

  recycle(): void {
    this.#request = this.#whole = null;
    if (this.#sources.length <= POOLED_KEYS && pool.length < POOL_SIZE) pool.push(this);
  }

  #askForMissing(request: Request): void {
    const session = request.origin;
    // Later, because parsing now would overwrite the frame that another client may be in the middle of.
    queueMicrotask(async () => {
      const frame = new Frame();
      frame.parse(request.bytes, request.start, request.end, MAX_COUNT, MAX_COUNT);
      const command = session.proxy.catalog.get("mget") as Command;
      // A value that has come is kept: read again, it could be newer than one that the client's next read has seen.
      const missing = Array.from({ length: this.#keyCount }, (_, key) => key).filter(
        (key) => this.#sources[key] === NO_BYTES,
      );
      const args = ["MGET", ...missing.map((key) => frame.argument(key + 1))];
      const reply = await perform(new Invocation(session, command, args));
      if (reply.isError) return request.onReply(reply);
      for (const [at, value] of reply.elements().entries()) this.#keep(missing[at], value);
      this.#answer(request);
    });
  }
}
