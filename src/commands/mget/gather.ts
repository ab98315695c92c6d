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
} from "../../backend/call.ts";
import type { SharedLink } from "../../backend/shared-link.ts";
import { Count } from "../../metrics/counters.ts";
import type { Chunk } from "../../resp/chunk.ts";
import { encodeCommand, type Frame } from "../../resp/frame.ts";
import type { Outbox } from "../../resp/outbox.ts";
import { encoded, nil } from "../../resp/replies.ts";
import { Reply } from "../../resp/reply.ts";
import { arrayHeaderEnd, INCOMPLETE, plainValueEnd } from "../../resp/reply-reader.ts";
import type { Request } from "../request.ts";
import type { Session } from "../session.ts";
import { Keys, NONE } from "./keys.ts";
import { Values } from "./values.ts";

const arrayHeaders = Array.from({ length: 257 }, (_, count) => encoded(`*${count}\r\n`));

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

  get complete(): boolean {
    return this.awaited === NONE;
  }

  writeTo(outbox: Outbox): void {
    this.gather.writeCommands(outbox, this.awaited);
  }

  skim(chunk: Chunk, start: number, end: number): number {
    return this.gather.skim(this, chunk, start, end);
  }

  absorb(reply: Reply): boolean {
    this.awaited = this.gather.take(this.awaited, reply);
    return !this.complete;
  }

  onReply(): void {
    this.gather.answerIfComplete();
  }

  scatter(): Call[] {
    return this.gather.callsFrom(this.awaited, this.sequence);
  }
}

export class Gather {
  readonly #keys = new Keys();
  readonly #values = new Values();
  /** An error, or the node's own reply when one command asked for every key. */
  #whole: Reply | null = null;
  /** By shard. */
  readonly #batches: (NodeBatch | undefined)[] = [];
  #slotCount = 0;
  #owed = 0;
  #size = 0;
  #request: Request | null = null;

  /** Shares the frame's keys out over the nodes. Returns null when one of them cannot be read by a batch now. */
  static of(session: Session, frame: Frame): Gather | null {
    const gather = pool.pop() ?? new Gather();
    gather.#keys.group(session.names, frame);
    if (gather.#assign(session)) return gather;
    gather.#batches.length = 0;
    gather.#recycle();
    return null;
  }

  #assign(session: Session): boolean {
    const { router } = session.proxy.backend;
    const keys = this.#keys;
    let slotCount = 0;
    for (let key = 0; key < keys.count; key++) {
      if (!keys.isFirst(key)) continue;
      const slot = keys.slotOf(key);
      const node = router.owners.get(slot);
      if (node === null || !session.admits(slot, REPEATABLE)) return false;
      const batch = this.#batches[node.shard.index] ?? this.#addBatch(node.shard.index);
      if (batch.link === null) {
        batch.link = router.linkForBatch(node, session.lane);
        if (batch.link === null) return false;
        batch.awaited = key;
      } else {
        keys.chain(batch.last, key);
      }
      batch.last = key;
      slotCount++;
    }
    this.#slotCount = slotCount;
    return true;
  }

  #addBatch(shard: number): NodeBatch {
    const batch = new NodeBatch(this);
    this.#batches[shard] = batch;
    return batch;
  }

  send(request: Request): void {
    const session = request.origin;
    const batches = this.#batches;
    this.#request = request;
    this.#owed = this.#slotCount;
    this.#size = 0;
    this.#values.expect(this.#keys.count);
    if (this.#slotCount < this.#keys.count && session.proxy.facts.cluster) this.#noteMultiKeySlots(session);
    for (let shard = 0; shard < batches.length; shard++) {
      const batch = batches[shard];
      if (batch === undefined || batch.link === null) continue;
      session.proxy.backend.router.sendBatch(batch, batch.link);
      batch.link = null;
    }
  }

  #noteMultiKeySlots(session: Session): void {
    const keys = this.#keys;
    for (let key = 0; key < keys.count; key++) {
      if (keys.nextInSlot(key) !== NONE && keys.isFirst(key)) session.noteMultiKey(keys.slotOf(key));
    }
  }

  writeCommands(outbox: Outbox, chain: number): void {
    const { bytes, origin } = this.#request as Request;
    this.#keys.writeCommands(outbox, chain, bytes, origin.names);
  }

  /** The same commands as calls of their own. */
  callsFrom(chain: number, sequence: number): Call[] {
    const keys = this.#keys;
    const { bytes, origin } = this.#request as Request;
    const { names, protocol } = origin;
    const calls: Call[] = [];
    for (let first = chain; first !== NONE; first = keys.nextSlot(first)) {
      const stored = keys.namesInSlot(first, bytes).map((name) => names.stored(name));
      const command = encodeCommand([stored.length === 1 ? "GET" : "MGET"].concat(stored));
      const flags = REPEATABLE | (stored.length === 1 ? 0 : MULTI_KEY);
      const options = { origin, protocol, database: names.backendDatabase, flags };
      const call = new CommandCall(keys.slotOf(first), command, options, (reply) => {
        this.take(first, reply);
        this.answerIfComplete();
      });
      call.sequence = sequence;
      calls.push(call);
    }
    return calls;
  }

  /** What `take` does, for as long as the replies are plain and lie whole in the read. Returns where it stopped. */
  skim(batch: NodeBatch, chunk: Chunk, from: number, end: number): number {
    const keys = this.#keys;
    const values = this.#values;
    const { bytes } = chunk;
    const source = values.addSource(bytes, chunk.hold());
    let taken = from;
    for (; batch.awaited !== NONE; batch.awaited = keys.nextSlot(batch.awaited)) {
      const first = batch.awaited;
      const alone = keys.nextInSlot(first) === NONE;
      const body = alone ? taken : arrayHeaderEnd(bytes, taken, end, keys.countInSlot(first));
      let at = body;
      for (let key = first; key !== NONE && at !== INCOMPLETE; key = keys.nextInSlot(key)) {
        const start = at;
        at = plainValueEnd(bytes, start, end);
        values.set(key, source, start, at);
      }
      if (at === INCOMPLETE) break;
      this.#size += at - body;
      this.#owed--;
      taken = at;
    }
    return taken;
  }

  /** Takes the reply for the slot whose first key is `first`, and returns that of the node's next slot. */
  take(first: number, reply: Reply): number {
    const keys = this.#keys;
    const alone = keys.nextInSlot(first) === NONE;
    if (reply.isError) {
      // MGET gives nil where GET complains of the type.
      const absent = nil((this.#request as Request).origin.protocol);
      if (alone && reply.text.startsWith("WRONGTYPE")) this.#keep(first, absent, [absent]);
      else this.#whole ??= reply;
    } else if (alone) {
      this.#keep(first, reply, [reply.rest === null ? reply : reply.detach()]);
    } else if (this.#slotCount === 1) {
      this.#whole = Reply.joined(reply, []);
    } else {
      this.#keep(first, reply, reply.elements());
    }
    this.#owed--;
    return keys.nextSlot(first);
  }

  /** `values` lie in `reply`. */
  #keep(first: number, reply: Reply, values: Reply[]): void {
    const source = this.#values.addSource(reply.bytes, reply.chunk);
    let key = first;
    for (const { start, end } of values) {
      this.#values.set(key, source, start, end);
      this.#size += end - start;
      key = this.#keys.nextInSlot(key);
    }
  }

  answerIfComplete(): void {
    if (this.#owed > 0) return;
    const request = this.#request as Request;
    const { count } = this.#keys;
    if (this.#slotCount > 1) request.origin.proxy.counters.add(Count.splits_total);
    // The gather is not used again: after an error it still holds some values.
    if (this.#whole !== null) return request.onReply(this.#whole);
    const header = arrayHeaders[count] ?? encoded(`*${count}\r\n`);
    request.tail = this;
    request.onReply(new Reply(header.bytes, header.start, header.end, null, header.size + this.#size));
  }

  /** Writes the values behind the array's header. That is its last use. */
  writeTo(outbox: Outbox): void {
    this.#values.writeTo(outbox);
    this.#recycle();
  }

  #recycle(): void {
    this.#request = null;
    if (this.#keys.count <= POOLED_KEYS && pool.length < POOL_SIZE) pool.push(this);
  }
}
