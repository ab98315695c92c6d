import { copyBytes } from "./copy-bytes.ts";
import { NO_BYTES } from "./frame.ts";
import { Queue } from "./queue.ts";
import { Reply } from "./reply.ts";
import { flushThisTurn, waitBriefly } from "./turn.ts";

const SMALL_BLOCK = 4 * 1024;
const LARGE_BLOCK = 64 * 1024;
/** From this size on, bytes are written from where they arrived. */
export const BY_REFERENCE = 16 * 1024;

// An outbox holds a block only while it has something to write, so an idle client holds none.
const smallBlocks: Buffer[] = [];
const largeBlocks: Buffer[] = [];

function recycle(block: Buffer): void {
  if (block.length === SMALL_BLOCK && smallBlocks.length < 2048) smallBlocks.push(block);
  else if (block.length === LARGE_BLOCK && largeBlocks.length < 64) largeBlocks.push(block);
}

export const MOST_PIECES = 64;
/** No socket takes more at once. */
const MOST_GATHERED = 4 * 1024 * 1024;

export interface Piece {
  bytes: Buffer;
  start: number;
  end: number;
}

interface Segment extends Piece {
  pooled: boolean;
  /** Released once all before this point is written. */
  given: Reply | null;
}

export interface Writable {
  /** Takes what fits, and returns how much that was, or -1 once closed. */
  write(bytes: Buffer, offset: number, length: number): number;
  /** The same for up to `MOST_PIECES`, in one call. `length` is their sum. */
  writePieces?(pieces: Piece[], length: number): number;
}

export interface Sink {
  append(bytes: Buffer, start: number, end: number): void;
}

export interface OutboxOwner {
  /** After each flush that wrote something. */
  onWritten(count: number): void;
}

function write(socket: Writable, pieces: Piece[], length: number): number {
  const [{ bytes, start }] = pieces;
  return pieces.length > 1 && socket.writePieces
    ? socket.writePieces(pieces, length)
    : socket.write(bytes, start, length);
}

/** What one socket has yet to write. Small frames are copied together; large ones are written as they came. */
export class Outbox implements Sink {
  readonly #owner: OutboxOwner;
  #socket: Writable | null = null;
  /** Written before `#block`. */
  #sealed: Queue<Segment> | null = null;
  #sealedSize = 0;
  #block: Buffer = NO_BYTES;
  #capacity = 0;
  #length = 0;
  #scheduled = false;
  /** The socket was full at the last flush. */
  #congested = false;
  /** What it holds may wait for more. */
  #expectsMore = false;
  #postponed = false;
  /** A brief wait has ended while it held these bytes, so the next is a whole one. */
  #hasWaited = false;

  constructor(owner: OutboxOwner) {
    this.#owner = owner;
  }

  get size(): number {
    return this.#sealedSize + this.#length;
  }

  get congested(): boolean {
    return this.#congested;
  }

  /** Until a socket is attached, bytes only collect. */
  attach(socket: Writable): void {
    this.#socket = socket;
    if (this.size > 0) this.#schedule();
  }

  append(bytes: Buffer, start: number, end: number): void {
    const size = end - start;
    if (size > this.#capacity - this.#length || size >= BY_REFERENCE) {
      if (this.#appendLarge(bytes, start, end)) return;
    }
    this.#length = copyBytes(bytes, start, end, this.#block, this.#length);
  }

  /**
   * Says whether more will follow what is appended next. One write for a whole pipeline costs both sides less than one
   * for each shard's part, so the first parts wait for the last, about ten milliseconds at most.
   */
  expectMore(more: boolean): void {
    if (more) {
      if (this.size === 0) this.#expectsMore = true;
    } else if (this.#expectsMore) {
      this.#expectsMore = false;
      this.#schedule();
    }
  }

  appendReply(reply: Reply): void {
    this.append(reply.bytes, reply.start, reply.end);
    if (reply.rest !== null) this.#appendPieces(reply.rest);
  }

  /** Not recursive, since the compiler would inline it into itself all over the hot path. */
  #appendPieces(pieces: Reply[]): void {
    let flat = 0;
    for (; flat < pieces.length && pieces[flat].rest === null; flat++)
      this.append(pieces[flat].bytes, pieces[flat].start, pieces[flat].end);
    if (flat === pieces.length) return;
    const unwritten = pieces.slice(flat).reverse();
    for (let piece = unwritten.pop(); piece !== undefined; piece = unwritten.pop()) {
      this.append(piece.bytes, piece.start, piece.end);
      if (piece.rest !== null) for (const inner of piece.rest.toReversed()) unwritten.push(inner);
    }
  }

  /** The same, from the reply's sole holder, who has no further use for it. */
  giveReply(reply: Reply): void {
    this.appendReply(reply);
    if (reply.size < BY_REFERENCE || this.#sealed === null) return reply.release();
    // A copy, since the borrowed reply is reused before it is written.
    const given = Reply.joined(reply, []);
    given.chunk = reply.chunk;
    reply.chunk = null;
    this.#sealed.push({ bytes: NO_BYTES, start: 0, end: 0, pooled: false, given });
  }

  /** Returns true when it has dealt with the bytes, and false when it has only made room for them. */
  #appendLarge(bytes: Buffer, start: number, end: number): boolean {
    const size = end - start;
    if (size >= BY_REFERENCE || this.#capacity === LARGE_BLOCK) this.#expectsMore = false;
    this.#schedule();
    if (size >= BY_REFERENCE) {
      this.#seal();
      // Behind a slow reader, a small view would keep its whole chunk alive for long.
      if (this.#congested && size * 2 < bytes.length) this.#enqueue(Buffer.copyBytesFrom(bytes, start, size), 0, size);
      else this.#enqueue(bytes, start, end);
      return true;
    }
    if (this.#capacity === LARGE_BLOCK) this.#seal();
    const old = this.#block;
    if (this.#length + size <= SMALL_BLOCK && this.#sealed === null) {
      this.#block = smallBlocks.pop() ?? Buffer.allocUnsafeSlow(SMALL_BLOCK);
    } else {
      this.#block = largeBlocks.pop() ?? Buffer.allocUnsafeSlow(LARGE_BLOCK);
      if (this.#length > 0) old.copy(this.#block, 0, 0, this.#length);
      recycle(old);
    }
    this.#capacity = this.#block.length;
    return false;
  }

  #schedule(): void {
    if (this.#expectsMore) {
      if (!this.#postponed) waitBriefly(this);
      this.#postponed = true;
    } else if (!this.#scheduled) {
      this.#scheduled = true;
      flushThisTurn(this);
    }
  }

  onWaitOver(): void {
    this.#postponed = false;
    if (this.#hasWaited || this.size === 0) return this.expectMore(false);
    this.#hasWaited = this.#expectsMore;
    if (this.#expectsMore) this.#schedule();
  }

  #enqueue(bytes: Buffer, start: number, end: number, pooled = false): void {
    this.#sealed ??= new Queue();
    this.#sealed.push({ bytes, start, end, pooled, given: null });
    this.#sealedSize += end - start;
  }

  #seal(written = 0): void {
    const length = this.#length;
    if (length - written > this.#capacity / 2) {
      this.#enqueue(this.#block, written, length, true);
    } else {
      // A block that waits mostly empty would hold far more memory than `size` admits.
      if (length > written)
        this.#enqueue(Buffer.copyBytesFrom(this.#block, written, length - written), 0, length - written);
      recycle(this.#block);
    }
    this.#block = NO_BYTES;
    this.#capacity = 0;
    this.#length = 0;
  }

  /** Called at the end of the turn, and when the socket has room again. */
  flush(): void {
    this.#scheduled = this.#expectsMore = this.#hasWaited = false;
    const socket = this.#socket;
    if (socket === null) return;
    const before = this.size;
    if (this.#sealed !== null) this.#flushSealed(socket, this.#sealed);
    if (this.#sealed === null && this.#length > 0) this.#seal(Math.max(0, socket.write(this.#block, 0, this.#length)));
    this.#congested = this.#sealed !== null;
    if (this.size < before) this.#owner.onWritten(before - this.size);
  }

  #flushSealed(socket: Writable, sealed: Queue<Segment>): void {
    while (sealed.length > 0) {
      const most = socket.writePieces === undefined ? 1 : MOST_PIECES;
      const pieces: Piece[] = [];
      let length = 0;
      for (let at = 0; at < sealed.length && pieces.length < most && length < MOST_GATHERED; at++) {
        const segment = sealed.at(at);
        if (segment.end > segment.start) pieces.push(segment);
        length += segment.end - segment.start;
      }
      const written = length === 0 ? 0 : Math.max(0, write(socket, pieces, length));
      this.#pass(sealed, written);
      if (written < length) return;
    }
    this.#sealed = null;
  }

  /** Lets go of what has been written. */
  #pass(sealed: Queue<Segment>, written: number): void {
    let left = written;
    for (let segment = sealed.first; segment !== undefined; segment = sealed.first) {
      const taken = Math.min(left, segment.end - segment.start);
      segment.start += taken;
      this.#sealedSize -= taken;
      left -= taken;
      if (segment.start < segment.end) return;
      sealed.shift();
      if (segment.pooled) recycle(segment.bytes);
      segment.given?.release();
    }
  }

  /** Drops what is unwritten. The owner appends nothing afterwards. */
  close(): void {
    this.#socket = null;
    this.#sealed = null;
    this.#sealedSize = 0;
    this.#seal(this.#length);
  }
}
