// MGET from the frame's bytes, with no strings. It gives what the plan in split.ts gives, several times faster.
import { ANY_COPY, Call, MULTI_KEY, REPEATABLE } from "../backend/call.ts";
import { SLOT_COUNT } from "../backend/slot.ts";
import type { Prefix } from "../keyspace/mapping.ts";
import { Count } from "../metrics/counters.ts";
import type { Frame } from "../resp/frame.ts";
import type { Outbox } from "../resp/outbox.ts";
import { encoded, nil } from "../resp/replies.ts";
import { Reply } from "../resp/reply.ts";
import { appendPrefixed, headerOf, type Request } from "./request.ts";
import type { Session } from "./session.ts";

/** For a key that is alone in its slot. It costs the shard less than MGET does. */
const GET = Buffer.from("*2\r\n$3\r\nGET\r\n");
const MINUS = 0x2d;

/** While one frame is being grouped: one more than the place of each slot's read. Otherwise all zero. */
const placeOfSlot = new Int32Array(SLOT_COUNT);
const arrayHeaders = Array.from({ length: 257 }, (_, count) => encoded(`*${count}\r\n`));

/** One key. The first of a slot is the call for all of them. */
class KeyRead extends Call {
  declare readonly gather: Gather;
  declare readonly index: number;
  declare readonly start: number;
  declare readonly end: number;
  declare readonly prefix: Prefix | null;
  declare others: KeyRead[] | null;

  constructor(gather: Gather, slot: number, index: number, start: number, end: number, prefix: Prefix | null) {
    super(gather.session, slot, gather.session.lane, REPEATABLE | ANY_COPY);
    this.gather = gather;
    this.index = index;
    this.start = start;
    this.end = end;
    this.prefix = prefix;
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
    const { bytes } = this.gather;
    if (this.prefix === null) outbox.append(bytes, headerOf(bytes, this.start), this.end + 2);
    else appendPrefixed(outbox, this.prefix, bytes, this.start, this.end, this.end + 2);
  }

  onReply(reply: Reply): void {
    const { gather, others } = this;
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
    const { names } = session;
    for (let i = 1; i < count; i++) {
      const start = offsets[2 * i];
      const end = offsets[2 * i + 1];
      const prefix = names.prefixOfBytes(bytes, start, end);
      const slot = names.slotOfBytes(prefix, bytes, start, end);
      const read = new KeyRead(this, slot, i - 1, start, end, prefix);
      if (placeOfSlot[slot] === 0) {
        placeOfSlot[slot] = reads.push(read);
      } else {
        const first = reads[placeOfSlot[slot] - 1];
        first.flags |= MULTI_KEY;
        first.others ??= [];
        first.others.push(read);
      }
    }
    for (let i = 0; i < reads.length; i++) placeOfSlot[reads[i].slot] = 0;
    this.owed = reads.length;
  }

  send(request: Request): void {
    const { reads, session } = this;
    this.request = request;
    if (reads.length > 1) session.proxy.counters.add(Count.splits_total);
    for (let i = 0; i < reads.length; i++) session.send(reads[i]);
  }

  finish(): void {
    const { values } = this;
    const header = arrayHeaders[values.length] ?? encoded(`*${values.length}\r\n`);
    (this.request as Request).onReply(this.outcome ?? Reply.joined(header, values));
  }
}
