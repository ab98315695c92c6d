import { Call } from "../backend/call.ts";
import type { Prefix } from "../keyspace/mapping.ts";
import type { Chunk } from "../resp/chunk.ts";
import { type Frame, NO_BYTES } from "../resp/frame.ts";
import type { Outbox } from "../resp/outbox.ts";
import { Reply } from "../resp/reply.ts";
import type { Session } from "./session.ts";

// These continue the flags of `backend/call.ts`.
/** It may change data. */
export const WRITES = 1 << 8;
/** CLIENT REPLY has turned its reply off. */
export const SILENT = 1 << 9;
/** The client's later commands wait for it. */
export const BARRIER = 1 << 10;
/** Nobody else holds its reply: it was forwarded unread, or answered from the cache. */
export const OWNS_REPLY = 1 << 11;

const POOL_SIZE = 8192;
const pool: Request[] = [];

/**
 * One command's place in its client's queue, and its one reply.
 * A command that is forwarded unread is also its own backend call, so that it costs a single object.
 */
export class Request extends Call {
  declare origin: Session;
  declare commandId: number;
  declare bytes: Buffer;
  declare start: number;
  declare end: number;
  /** Where its only key lies in `bytes`, when it is forwarded unread. */
  declare keyStart: number;
  declare keyEnd: number;
  declare prefix: Prefix | null;
  declare startedAt: number;
  declare reply: Reply | null;
  declare nextOfClient: Request | null;
  /** The rest of its reply, where that is written straight from its parts. */
  declare tail: { writeTo(outbox: Outbox): void } | null;

  constructor(
    session: Session,
    commandId: number,
    slot: number,
    flags: number,
    bytes: Buffer,
    start: number,
    end: number,
  ) {
    super(session, slot, session.lane, flags);
    this.commandId = commandId;
    this.bytes = bytes;
    this.start = start;
    this.end = end;
    this.keyStart = 0;
    this.keyEnd = 0;
    this.prefix = null;
    this.startedAt = 0;
    this.reply = null;
    this.nextOfClient = null;
    this.tail = null;
  }

  /**
   * For the hot paths, where fresh objects cost a sixth of the time in cache misses and collection.
   * The caller must forget the request when it answers it: a second answer would go to another client.
   */
  static pooled(session: Session, commandId: number, slot: number, flags: number, frame: Frame): Request {
    const request = pool.pop();
    if (request === undefined) {
      const fresh = new Request(session, commandId, slot, flags, frame.bytes, frame.start, frame.end);
      fresh.spare = Reply.of(NO_BYTES);
      return fresh;
    }
    request.origin = session;
    request.slot = slot;
    request.lane = session.lane;
    request.flags = flags;
    request.commandId = commandId;
    request.bytes = frame.bytes;
    request.start = frame.start;
    request.end = frame.end;
    return request;
  }

  /** Called once its reply is in the outbox. */
  recycle(): void {
    if (this.spare === null) return;
    this.bytes = this.spare.bytes = NO_BYTES;
    this.tail = this.reply = this.nextOfClient = this.detour = this.prefix = null;
    if (pool.length < POOL_SIZE) pool.push(this);
  }

  writeTo(outbox: Outbox): void {
    const { bytes, prefix, keyStart } = this;
    if (prefix === null) return outbox.append(bytes, this.start, this.end);
    outbox.append(bytes, this.start, headerOf(bytes, keyStart));
    appendPrefixed(outbox, prefix, bytes, keyStart, this.keyEnd, this.end);
  }

  onReply(reply: Reply): void {
    this.origin.connection.answer(this, reply);
  }

  /** Only for a pooled request. */
  answerFrom(cached: Chunk): void {
    this.flags |= OWNS_REPLY;
    this.onReply((this.spare as Reply).cutFrom(cached, 0, cached.bytes.length));
  }
}

/** Where the `$` of the argument at `start` is. */
export function headerOf(bytes: Buffer, start: number): number {
  let at = start - 4;
  while (bytes[at] !== 0x24) at--;
  return at;
}

/** Writes a key under its stored name, and the frame's bytes behind it up to `end`. */
export function appendPrefixed(
  outbox: Outbox,
  prefix: Prefix,
  bytes: Buffer,
  keyStart: number,
  keyEnd: number,
  end: number,
): void {
  const header = prefix.headerFor(keyEnd - keyStart);
  outbox.append(header, 0, header.length);
  outbox.append(bytes, keyStart, end);
}
