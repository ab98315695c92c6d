// MGET from the frame's bytes, with no strings. It gives what the plan in split.ts gives, several times faster.
import { ANY_COPY, Call, MULTI_KEY, REPEATABLE } from "../backend/call.ts";
import { SLOT_COUNT } from "../backend/slot.ts";
import type { Prefix } from "../keyspace/mapping.ts";
import { Count } from "../metrics/counters.ts";
import { type Frame, NO_BYTES } from "../resp/frame.ts";
import type { Outbox } from "../resp/outbox.ts";
import { encoded, nil } from "../resp/replies.ts";
import { Reply } from "../resp/reply.ts";
import { appendPrefixed, headerOf, type Request } from "./request.ts";
import type { Session } from "./session.ts";

/** For a key that is alone in its slot. It costs the shard less than MGET does. */
const GET = Buffer.from("*2\r\n$3\r\nGET\r\n");
const MINUS = 0x2d;

/** Groups one frame's keys by slot: open addressing, each cell one more than a place in `reads`. */
const places = new Int32Array(SLOT_COUNT);
const POOL_SIZE = 8192;
const pool: KeyRead[] = [];
const arrayHeaders = Array.from({ length: 257 }, (_, count) => encoded(`*${count}\r\n`));

/** One key. The first of a slot is the call for all of them. */
class KeyRead extends Call {
  declare gather: Gather | null;
  declare index: number;
  declare start: number;
  declare end: number;
  declare prefix: Prefix | null;
  declare others: KeyRead[] | null;

  constructor() {
    super(null, 0, 0, 0);
    this.spare = Reply.of(NO_BYTES);
    this.gather = null;
    this.index = 0;
    this.start = 0;
    this.end = 0;
    this.prefix = null;
    this.others = null;
  }

  writeTo(outbox: Outbox): void {
    const { others } = this;
    const head = others === null ? GET : Buffer.from(`*${others.length + 2}\r\n$4\r\nMGET\r\n`);
    outbox.append(head, 0, head.length);
    this.writeKey(outbox);
    if (others !== null) for (const other of others) other.writeKey(outbox);
  }

  writeKey(outbox: Outbox): void {
    const { bytes } = this.gather as Gather;
    if (this.prefix === null) outbox.append(bytes, headerOf(bytes, this.start), this.end + 2);
    else appendPrefixed(outbox, this.prefix, bytes, this.start, this.end, this.end + 2);
  }

  onReply(reply: Reply): void {
    const { others } = this;
    const gather = this.gather as Gather;
    if (reply.bytes[reply.start] === MINUS) {
      // MGET gives nil where GET complains of the type.
      if (others === null && reply.text.startsWith("WRONGTYPE")) gather.values[this.index] = nil(this.lane & 1 ? 3 : 2);
      else gather.outcome ??= reply;
    } else if (others === null) {
      gather.values[this.index] = reply;
    } else if (others.length + 1 === gather.values.length) {
      gather.outcome = reply;
    } else {
      const values = reply.elements();
      gather.values[this.index] = values[0];
      for (let i = 0; i < others.length; i++) gather.values[others[i].index] = values[i + 1];
    }
    if (--gather.owed === 0) gather.finish();
  }
}

export class Gather {
  declare readonly session: Session;
  declare readonly bytes: Buffer;
  declare readonly values: Reply[];
  declare readonly reads: KeyRead[];
  declare owed: number;
  /** An error, or the whole reply when all keys share a slot. */
  declare outcome: Reply | null;
  declare request: Request | null;

  constructor(session: Session, frame: Frame) {
    const { bytes, offsets, count } = frame;
    const reads: KeyRead[] = [];
    this.session = session;
    this.bytes = bytes;
    this.values = new Array(count - 1);
    this.reads = reads;
    this.outcome = null;
    this.request = null;
    const { names, lane } = session;
    // Only as much of the table as the keys need is touched, so that it stays in the processor's cache.
    const mask = Math.min(SLOT_COUNT, 4 << (31 - Math.clz32(count))) - 1;
    for (let cell = 0; cell <= mask; cell++) places[cell] = 0;
    for (let i = 1; i < count; i++) {
      const start = offsets[2 * i];
      const end = offsets[2 * i + 1];
      const prefix = names.prefixOfBytes(bytes, start, end);
      const slot = names.slotOfBytes(prefix, bytes, start, end);
      const read = pool.pop() ?? new KeyRead();
      read.origin = session;
      read.slot = slot;
      read.lane = lane;
      read.flags = REPEATABLE | ANY_COPY;
      read.gather = this;
      read.index = i - 1;
      read.start = start;
      read.end = end;
      read.prefix = prefix;
      let cell = slot & mask;
      while (places[cell] !== 0 && reads[places[cell] - 1].slot !== slot) cell = (cell + 1) & mask;
      if (places[cell] === 0) {
        places[cell] = reads.push(read);
      } else {
        const first = reads[places[cell] - 1];
        first.flags |= MULTI_KEY;
        first.others ??= [];
        first.others.push(read);
      }
    }
    this.owed = reads.length;
  }

  send(request: Request): void {
    const { reads, session } = this;
    this.request = request;
    request.parts = this;
    if (reads.length > 1) session.proxy.counters.add(Count.splits_total);
    // The last send can answer the request and recycle the reads, but no earlier one can.
    for (let i = 0; i < reads.length; i++) session.send(reads[i]);
  }

  recycle(): void {
    const { reads } = this;
    for (let i = 0; i < reads.length && pool.length < POOL_SIZE; i++) {
      const read = reads[i];
      (read.spare as Reply).bytes = NO_BYTES;
      read.gather = read.others = read.detour = null;
      pool.push(read);
    }
  }

  finish(): void {
    const { values } = this;
    const header = arrayHeaders[values.length] ?? encoded(`*${values.length}\r\n`);
    (this.request as Request).onReply(this.outcome ?? Reply.joined(header, values));
  }
}
