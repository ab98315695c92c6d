// MGET from the frame's bytes, with no string or object for each key. It gives what the plan in split.ts gives, which
// serves wherever this shortcut cannot: in MULTI, with replicas, or while a node is down or a slot is fenced.
import {
  BATCH,
  type Batch,
  BLOCK,
  BORROWS,
  Call,
  CommandCall,
  MULTI_KEY,
  NO_SLOT,
  REPEATABLE,
} from "../backend/call.ts";
import type { SharedLink } from "../backend/shared-link.ts";
import { SLOT_COUNT } from "../backend/slot.ts";
import { Count } from "../metrics/counters.ts";
import type { Chunk } from "../resp/chunk.ts";
import { encodeCommand, type Frame } from "../resp/frame.ts";
import { BY_REFERENCE, type Outbox } from "../resp/outbox.ts";
import { encoded, nil } from "../resp/replies.ts";
import { Reply } from "../resp/reply.ts";
import { INCOMPLETE, plainValueEnd } from "../resp/reply-reader.ts";
import { appendPrefixed, type Request } from "./request.ts";
import type { Session } from "./session.ts";

/** For a key that is alone in its slot. It costs the shard less than MGET does. */
const GET = Buffer.from("*2\r\n$3\r\nGET\r\n");
const MINUS = 0x2d;
const NONE = -1;

/**
 * Each key has these cells in a gather's table. The keys of a slot are chained, and so are the slots of a node.
 * START and END tell where the key lies in the request, and FROM where its header starts. Once its value has come, they
 * tell where that lies, and in which of the sources.
 */
const [SLOT, NEXT_IN_SLOT, NEXT_SLOT, FROM, START, END, CELLS] = [0, 1, 2, 3, 4, 5, 6];

/** Groups one frame's keys by open addressing: each cell is one more than the last key so far of a slot. */
const lastOfSlot = new Int32Array(SLOT_COUNT);
const arrayHeaders = Array.from({ length: 257 }, (_, count) => encoded(`*${count}\r\n`));

const mgetHead = (count: number): Buffer => Buffer.from(`*${count + 1}\r\n$4\r\nMGET\r\n`);
const mgetHeads = Array.from({ length: 17 }, (_, count) => mgetHead(count));

const POOLED_KEYS = 256;
const POOL_SIZE = 1024;
const pool: Gather[] = [];

/** One command for each slot that a node owns, written and answered as one call. */
class NodeBatch extends Call implements Batch {
  declare readonly gather: Gather;
  declare link: SharedLink | null;
  /** The first key of the slot whose reply comes next, and that of the last slot. */
  declare awaited: number;
  declare last: number;

  constructor(gather: Gather) {
    super(null, NO_SLOT, 0, BLOCK | BATCH | BORROWS);
    this.gather = gather;
    this.link = null;
    this.awaited = NONE;
    this.last = NONE;
  }

  writeTo(outbox: Outbox): void {
    this.gather.writeCommands(outbox, this.awaited);
  }

  skim(chunk: Chunk, start: number, end: number): number {
    return this.gather.skim(this, chunk, start, end);
  }

  absorb(reply: Reply): boolean {
    if (this.awaited === this.last) return false;
    this.awaited = this.gather.take(this.awaited, reply);
    return true;
  }

  onReply(reply: Reply): void {
    this.gather.take(this.awaited, reply);
  }

  scatter(): Call[] {
    return this.gather.callsFrom(this.awaited, this.sequence);
  }
}

export class Gather {
  #table = new Int32Array(0);
  /** The bytes that hold the values. */
  readonly #sources: Buffer[] = [];
  /** The reads that the values lie in. */
  readonly #held: Chunk[] = [];
  /** An error, or the node's own reply when one command asked for every key. */
  #whole: Reply | null = null;
  /** By shard. */
  readonly #batches: (NodeBatch | undefined)[] = [];
  #keyCount = 0;
  /** Some key's stored name differs from the client's. */
  #prefixed = false;
  #slotCount = 0;
  #owed = 0;
  #size = 0;
  #request: Request | null = null;

  /** Groups the frame's keys by slot. */
  static of(session: Pick<Session, "names">, frame: Frame): Gather {
    const gather = pool.pop() ?? new Gather();
    gather.#group(session, frame);
    return gather;
  }

  #group({ names }: Pick<Session, "names">, frame: Frame): void {
    const { bytes, offsets } = frame;
    const keyCount = frame.count - 1;
    if (keyCount * CELLS > this.#table.length) this.#table = new Int32Array(keyCount * CELLS);
    const table = this.#table;
    // Only as much as the keys need is touched, so that it stays in the processor's cache.
    const mask = Math.min(SLOT_COUNT, 8 << (31 - Math.clz32(frame.count))) - 1;
    for (let cell = 0; cell <= mask; cell++) lastOfSlot[cell] = 0;
    let prefixed = false;
    for (let key = 0; key < keyCount; key++) {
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
      table[key * CELLS + FROM] = offsets[2 * key + 1] + 2;
      table[key * CELLS + START] = start;
      table[key * CELLS + END] = end;
      table[key * CELLS + NEXT_IN_SLOT] = NONE;
      // Until the slots are chained, this marks the keys that are not the first of theirs.
      table[key * CELLS + NEXT_SLOT] = previous;
      lastOfSlot[cell] = key + 1;
    }
    this.#keyCount = keyCount;
    this.#prefixed = prefixed;
  }

  /** Shares the slots out over the nodes. Returns false when one of them cannot be read by a batch now. */
  assign(session: Session): boolean {
    const { router } = session.proxy.backend;
    const table = this.#table;
    this.#size = this.#slotCount = 0;
    for (let key = 0; key < this.#keyCount; key++) {
      if (table[key * CELLS + NEXT_SLOT] !== NONE) continue;
      const slot = table[key * CELLS + SLOT];
      const node = router.owners.get(slot);
      if (node === null || !session.admits(slot, REPEATABLE)) return this.#unassign();
      const batch = this.#batches[node.shard.index] ?? this.#addBatch(node.shard.index);
      if (batch.link === null) {
        batch.link = router.linkForBatch(node, session.lane);
        if (batch.link === null) return this.#unassign();
        batch.awaited = key;
      } else {
        table[batch.last * CELLS + NEXT_SLOT] = key;
      }
      batch.last = key;
      this.#slotCount++;
    }
    return true;
  }

  #unassign(): false {
    this.#batches.length = 0;
    return false;
  }

  send(request: Request): void {
    const { router } = request.origin.proxy.backend;
    const batches = this.#batches;
    this.#request = request;
    this.#owed = this.#slotCount;
    for (let shard = 0; shard < batches.length; shard++) {
      const batch = batches[shard];
      if (batch === undefined || batch.link === null) continue;
      router.sendBatch(batch, batch.link);
      batch.link = null;
    }
  }

  #addBatch(shard: number): NodeBatch {
    const batch = new NodeBatch(this);
    this.#batches[shard] = batch;
    return batch;
  }

  writeCommands(outbox: Outbox, firstKey: number): void {
    const table = this.#table;
    const { bytes, origin: session } = this.#request as Request;
    for (let first = firstKey; first !== NONE; first = table[first * CELLS + NEXT_SLOT]) {
      const head = table[first * CELLS + NEXT_IN_SLOT] === NONE ? GET : this.#beginMget(first, session);
      outbox.append(head, 0, head.length);
      for (let key = first; key !== NONE; key = table[key * CELLS + NEXT_IN_SLOT]) {
        const start = table[key * CELLS + START];
        const end = table[key * CELLS + END];
        const prefix = this.#prefixed ? session.names.prefixOfBytes(bytes, start, end) : null;
        if (prefix === null) outbox.append(bytes, table[key * CELLS + FROM], end + 2);
        else appendPrefixed(outbox, prefix, bytes, start, end, end + 2);
      }
    }
  }

  #beginMget(first: number, session: Session): Buffer {
    const table = this.#table;
    let count = 0;
    for (let key = first; key !== NONE; key = table[key * CELLS + NEXT_IN_SLOT]) count++;
    if (session.proxy.facts.cluster) session.noteMultiKey(table[first * CELLS + SLOT]);
    return mgetHeads[count] ?? mgetHead(count);
  }

  /** The same commands as calls of their own, from the slot of `firstKey` on. */
  callsFrom(firstKey: number, sequence: number): Call[] {
    const table = this.#table;
    const { bytes, origin } = this.#request as Request;
    const { names, protocol } = origin;
    const calls: Call[] = [];
    for (let first = firstKey; first !== NONE; first = table[first * CELLS + NEXT_SLOT]) {
      const keys: string[] = [];
      for (let key = first; key !== NONE; key = table[key * CELLS + NEXT_IN_SLOT]) {
        keys.push(names.stored(bytes.toString("latin1", table[key * CELLS + START], table[key * CELLS + END])));
      }
      const command = encodeCommand([keys.length === 1 ? "GET" : "MGET"].concat(keys));
      const flags = REPEATABLE | (keys.length === 1 ? 0 : MULTI_KEY);
      const options = { origin, protocol, database: names.backendDatabase, flags };
      const call = new CommandCall(table[first * CELLS + SLOT], command, options, (reply) => this.take(first, reply));
      call.sequence = sequence;
      calls.push(call);
    }
    return calls;
  }

  /** What `take` does, for a run of keys that are alone in their slots. The batch's last reply is left for its link. */
  skim(batch: NodeBatch, chunk: Chunk, from: number, end: number): number {
    const table = this.#table;
    const { bytes } = chunk;
    const source = this.#sourceOf(bytes);
    let start = from;
    let key = batch.awaited;
    for (; key !== batch.last && start < end && table[key * CELLS + NEXT_IN_SLOT] === NONE; this.#owed--) {
      const next = plainValueEnd(bytes, start, end);
      if (next === INCOMPLETE) break;
      this.#place(key, source, start, next);
      key = table[key * CELLS + NEXT_SLOT];
      start = next;
    }
    batch.awaited = key;
    this.#hold(chunk.hold());
    return start;
  }

  /** Takes the reply for the slot whose first key is `first`, and returns that of the node's next slot. */
  take(first: number, reply: Reply): number {
    const table = this.#table;
    const alone = table[first * CELLS + NEXT_IN_SLOT] === NONE;
    if (reply.bytes[reply.start] === MINUS) {
      // MGET gives nil where GET complains of the type.
      if (alone && reply.text.startsWith("WRONGTYPE"))
        this.#keep(first, nil((this.#request as Request).origin.protocol));
      else this.#whole ??= reply;
    } else if (alone) {
      this.#keep(first, reply.rest === null ? reply : reply.detach());
      this.#hold(reply.chunk);
    } else if (this.#slotCount === 1) {
      this.#whole = Reply.joined(reply, []);
    } else {
      let key = first;
      for (const value of reply.elements()) {
        this.#keep(key, value);
        key = table[key * CELLS + NEXT_IN_SLOT];
      }
      this.#hold(reply.chunk);
    }
    const next = table[first * CELLS + NEXT_SLOT];
    if (--this.#owed === 0) this.#answer(this.#request as Request);
    return next;
  }

  /** Takes over a hold on a read. One hold for each read is enough. */
  #hold(chunk: Chunk | null): void {
    const held = this.#held;
    if (chunk === null) return;
    if (held.length > 0 && held[held.length - 1] === chunk) chunk.release();
    else held.push(chunk);
  }

  #sourceOf(bytes: Buffer): number {
    const sources = this.#sources;
    if (sources.length === 0 || sources[sources.length - 1] !== bytes) sources.push(bytes);
    return sources.length - 1;
  }

  #keep(key: number, value: Reply): void {
    this.#place(key, this.#sourceOf(value.bytes), value.start, value.end);
  }

  #place(key: number, source: number, start: number, end: number): void {
    const table = this.#table;
    table[key * CELLS + FROM] = source;
    table[key * CELLS + START] = start;
    table[key * CELLS + END] = end;
    this.#size += end - start;
  }

  #answer(request: Request): void {
    const whole = this.#whole;
    if (this.#slotCount > 1) request.origin.proxy.counters.add(Count.splits_total);
    // The gather is not used again: after an error it still holds some values.
    if (whole !== null) return request.onReply(whole);
    const header = arrayHeaders[this.#keyCount] ?? encoded(`*${this.#keyCount}\r\n`);
    request.tail = this;
    request.onReply(new Reply(header.bytes, header.start, header.end, null, header.size + this.#size));
  }

  /** Writes the values behind the array's header. That is its last use. */
  writeTo(outbox: Outbox): void {
    const table = this.#table;
    const sources = this.#sources;
    let large = false;
    for (let key = 0; key < this.#keyCount; ) {
      const source = table[key * CELLS + FROM];
      const start = table[key * CELLS + START];
      let end = start;
      // Neighbours that came from one node lie side by side, and are copied together.
      for (
        ;
        key < this.#keyCount && table[key * CELLS + FROM] === source && table[key * CELLS + START] === end;
        key++
      ) {
        end = table[key * CELLS + END];
      }
      outbox.append(sources[source], start, end);
      if (end - start >= BY_REFERENCE) large = true;
    }
    // A large value is not copied, and still needs its read.
    for (let chunk = this.#held.pop(); chunk !== undefined; chunk = this.#held.pop()) if (!large) chunk.release();
    while (sources.length > 0) sources.pop();
    this.recycle();
  }

  recycle(): void {
    this.#request = null;
    if (this.#table.length <= POOLED_KEYS * CELLS && pool.length < POOL_SIZE) pool.push(this);
  }
}
