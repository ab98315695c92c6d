import type { Chunk } from "../resp/chunk.ts";
import { digitsOf, type Encodable, encodeCommand, writeHeader } from "../resp/frame.ts";
import type { Outbox } from "../resp/outbox.ts";
import { integer, OK } from "../resp/replies.ts";
import { type Protocol, Reply } from "../resp/reply.ts";
import { outcomeUnknown } from "./failures.ts";
import type { Node } from "./node.ts";

const [LF, STAR, MINUS] = Buffer.from("\n*-");

/** Running it twice does no harm, so it is sent again when its link dies. */
export const REPEATABLE = 1;
/** It names several keys of one slot, so it draws TRYAGAIN while that slot migrates. */
export const MULTI_KEY = 2;
/** It also names a key that never exists, so nothing of it ever runs in a migrating slot. */
export const GUARDED = 4;
/** A replica may answer it. */
export const ANY_COPY = 8;
/** It runs user code, which can return any error text after it has had effects. */
export const SCRIPT = 16;
/** It draws several replies, and is an `Absorbing`. */
export const BLOCK = 32;
/** It was sent to a replica, and falls back to the primary. */
export const ON_REPLICA = 64;
/** It is a `Batch`. */
export const BATCH = 128;
/** It is done with a reply, other than an error, when it returns, so it can be lent `Reply.borrowed`. */
export const BORROWS = 256;

// The flags between are those of `session/request.ts`.
/** No later call of any origin may run ahead of it: it is one part of an atomic read, or a read that clients share. */
export const ORDERED = 1 << 14;
/** One has, or may have. */
export const OVERTAKEN = 1 << 15;
/** It has the `skim` and `complete` of a `Batch`, and is none. */
export const SKIMS = 1 << 16;
/** It has no slot, and reads keys of any on its node, so every later gate there waits for it. */
export const WHOLE_NODE = 1 << 17;
/** It passed the gates before the worker had joined some node, so it must not be sent on without passing them again. */
export const UNGATED = 1 << 18;

/** The slot of a call that is addressed to a node, and follows no redirect. */
export const NO_SLOT = -1;

/** A link serves one protocol and one of the backend's databases, so it never changes state under its calls. */
export function laneOf(protocol: Protocol, backendDatabase: number): number {
  return backendDatabase * 4 + (protocol - 2);
}

/**
 * Added to a lane for reads from a replica. Only such a link says READONLY,
 * so a primary that has been demoted redirects reads instead of answering them late.
 */
export const REPLICA_LANE = 2;

/** The state of a call that could not be delivered at the first try. */
export interface RetryState {
  deadline: number;
  bounces: number;
  retryAt: number;
  /** Where ASK pointed. It holds only while `owner` still owns the slot. */
  ask: { target: Node; owner: Node | null } | null;
  /** The error with which a node turned it away for now, which is its answer if it cannot be sent again. */
  refusal: Reply | null;
  /** The node will take no write for this slot, so none of the origin's later writes has run there either. */
  wrongNode: boolean;
  /** How often a link has died with this call's reply next in line. */
  linksLost: number;
}

/** One message for a backend, and the one reply that it is owed. Fields are set in the constructor alone, for speed. */
export abstract class Call {
  /** Calls of one origin on one slot run in the order of their `sequence`. */
  declare origin: object | null;
  declare slot: number;
  declare lane: number;
  declare flags: number;
  declare sequence: number;
  declare nextOnLink: Call | null;
  declare retry: RetryState | null;

  constructor(origin: object | null, slot: number, lane: number, flags: number) {
    this.origin = origin;
    this.slot = slot;
    this.lane = lane;
    this.flags = flags;
    this.sequence = 0;
    this.nextOnLink = null;
    this.retry = null;
  }

  /** May be called again, after a redirect. */
  abstract writeTo(outbox: Outbox): void;

  /** Called exactly once. A failure arrives as an error reply. */
  abstract onReply(reply: Reply): void;
}

export interface CallOptions {
  protocol?: Protocol;
  /** The backend's own database: `DatabaseNames.backendDatabase`. */
  database?: number;
  flags?: number;
  origin?: object;
}

export class CommandCall extends Call {
  readonly #bytes: Buffer;
  readonly #callback: (reply: Reply) => void;

  constructor(slot: number, bytes: Buffer, options: CallOptions, callback: (reply: Reply) => void) {
    super(options.origin ?? null, slot, laneOf(options.protocol ?? 2, options.database ?? 0), options.flags ?? 0);
    this.#bytes = bytes;
    this.#callback = callback;
  }

  writeTo(outbox: Outbox): void {
    outbox.append(this.#bytes, 0, this.#bytes.length);
  }

  onReply(reply: Reply): void {
    this.#callback(reply);
  }
}

export interface Absorbing extends Call {
  /** Offered each reply first. Returns false for the last one, which then goes to `onReply`. */
  absorb(reply: Reply): boolean;
  /** Once it is answered: why the link must close, as its replies are out of step. */
  readonly linkFailure?: string;
}

/**
 * Commands for several slots of one node, as one call for as long as nothing goes wrong. It is sent only while no slot is
 * fenced, and before an error, a lost link or a fence is handled it gives its place to an ordinary call for each slot.
 */
export interface Batch extends Absorbing {
  /** It has absorbed its last reply. */
  readonly complete: boolean;
  /** Absorbs as many plain values as it can from `start` on, and returns where it stopped. */
  skim(chunk: Chunk, start: number, end: number): number;
  /** Called once it is complete. */
  onReply(): void;
  /** For the replies that it still awaits, in their order. */
  scatter(): Call[];
}

const [NONE, ONE] = [integer(0), integer(1)];
const [OK_WORD, NONE_WORD, ONE_WORD] = [OK, NONE, ONE].map(({ bytes, start }) => bytes.readInt32LE(start));

/** Commands for one node that are not routed, as one call. Those that a lost link leaves unanswered get its failure. */
export class Series extends Call implements Absorbing {
  readonly #commands: Buffer;
  readonly #count: number;
  readonly #replies: Reply[] = [];
  readonly #callback: (replies: Reply[]) => void;

  constructor(commands: Buffer, count: number, lane: number, callback: (replies: Reply[]) => void) {
    super(null, NO_SLOT, lane, BLOCK | SKIMS);
    this.#commands = commands;
    this.#count = count;
    this.#callback = callback;
  }

  get complete(): boolean {
    return this.#replies.length === this.#count;
  }

  writeTo(outbox: Outbox): void {
    outbox.append(this.#commands, 0, this.#commands.length);
  }

  /** Takes the usual replies, which need no object each. */
  skim({ bytes }: Chunk, start: number, end: number): number {
    const replies = this.#replies;
    let at = start;
    while (replies.length < this.#count && at + 4 <= end) {
      const word = bytes.readInt32LE(at);
      const reply = word === OK_WORD ? OK : word === NONE_WORD ? NONE : word === ONE_WORD ? ONE : null;
      if (reply === null || at + reply.size > end) break;
      replies.push(reply);
      at += reply.size;
    }
    return at;
  }

  absorb(reply: Reply): boolean {
    return this.#replies.push(reply) < this.#count;
  }

  onReply(last?: Reply): void {
    while (!this.complete) this.#replies.push(last as Reply);
    this.#callback(this.#replies);
  }
}

export interface BlockResult {
  /** EXEC's reply, or the failure that kept it from arriving. */
  reply: Reply;
  /** Why EXEC was aborted, when a command was refused while queueing. */
  queueError: Reply | null;
}

/**
 * Inside MULTI this answers at once. After a MULTI that was denied it blocks until its link is closed, and so keeps the
 * commands behind it from running one by one.
 */
export const TRIPWIRE = ["WAIT", "2147483647", "0"];

const MULTI = encodeCommand(["MULTI"]);
const MULTI_AND_TRIPWIRE = Buffer.concat([MULTI, encodeCommand(TRIPWIRE)]);
const EXEC = encodeCommand(["EXEC"]);

/** MULTI, some commands and EXEC, written in one piece so that they can share a link with other clients. */
export class Block extends Call implements Absorbing {
  /** Whether the backend's user may run the tripwire. Both are set by the worker that follows its rights. */
  static hasTripwire = false;
  static onMultiRefused = (): void => {};

  declare queueError: Reply | null;
  declare linkFailure: string | undefined;
  declare private readonly commands: Buffer[];
  /** Of the commands, whose array has left the processor's cache by the time of the replies. */
  declare private readonly count: number;
  declare private readonly callback: (result: BlockResult) => void;
  declare private readonly tripwires: number;
  declare private readonly unseen: number;
  declare private absorbed: number;

  /** EXEC's reply leaves out those of the first `unseen` commands, each of which must be one line. */
  constructor(
    slot: number,
    commands: Encodable[],
    options: CallOptions,
    callback: (result: BlockResult) => void,
    unseen = 0,
  ) {
    const lane = laneOf(options.protocol ?? 2, options.database ?? 0);
    super(options.origin ?? null, slot, lane, (options.flags ?? 0) | BLOCK | MULTI_KEY | BORROWS);
    this.queueError = null;
    this.linkFailure = undefined;
    this.commands = commands.map(encodeCommand);
    this.count = commands.length;
    this.callback = callback;
    this.tripwires = Number(Block.hasTripwire);
    this.unseen = unseen;
    this.absorbed = 0;
  }

  writeTo(outbox: Outbox): void {
    this.absorbed = 0;
    this.queueError = null;
    this.linkFailure = undefined;
    const opening = this.tripwires === 0 ? MULTI : MULTI_AND_TRIPWIRE;
    outbox.append(opening, 0, opening.length);
    for (const command of this.commands) outbox.append(command, 0, command.length);
    outbox.append(EXEC, 0, EXEC.length);
  }

  /** Takes MULTI's reply and each QUEUED. Returns false for the reply that ends the block. */
  absorb(reply: Reply): boolean {
    if (this.absorbed > this.tripwires + this.count) return false;
    if (this.absorbed++ === 0 && reply.isError) {
      this.linkFailure = `the backend refused MULTI (${reply.text})`;
      Block.onMultiRefused();
      return false;
    }
    if (reply.isError) this.queueError ??= reply;
    else reply.release();
    return true;
  }

  onReply(reply: Reply): void {
    // The tripwire may have been denied along with MULTI.
    const result = this.linkFailure === undefined ? this.#ownCopyOf(reply) : outcomeUnknown(this.linkFailure);
    this.callback({ reply: result, queueError: this.queueError });
  }

  #ownCopyOf(reply: Reply): Reply {
    if (reply.isError) return reply;
    const bytes = reply.copy();
    reply.release();
    if (bytes[0] !== STAR || bytes[1] === MINUS) return Reply.of(bytes);
    let at = 0;
    for (let lines = 1 + this.tripwires + this.unseen; lines > 0; at++) if (bytes[at] === LF) lines--;
    // The new header takes the end of what is left out, and is no longer than the old one.
    const count = this.count - this.unseen;
    at -= "*\r\n".length + digitsOf(count);
    writeHeader(bytes, at, STAR, count);
    return Reply.of(bytes, at);
  }
}
