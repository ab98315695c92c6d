import type { Chunk } from "./chunk.ts";
import { copyBytes, copyOf, copyText } from "./copy-bytes.ts";

const CR = 0x0d;
const LF = 0x0a;
const STAR = 0x2a;
const DOLLAR = 0x24;
const ZERO = 0x30;

const USUAL_OFFSETS = new Int32Array(2048);

/** Up to this length, a frame is decoded as one text. */
const SHORT_FRAME = 256;

export const NO_BYTES: Buffer = Buffer.alloc(0);

/** A string is latin1: one character per byte. */
export type Argument = string | Buffer | number;

/** One request: its bytes, and where each argument lies in them. Valid only until any frame is next parsed. */
export class Frame {
  bytes: Buffer = NO_BYTES;
  /** Where this is set, whoever keeps the bytes must hold it. */
  chunk: Chunk | null = null;
  start = 0;
  end = 0;
  count = 0;
  /** Argument `i` runs from `offsets[2 * i]` to `offsets[2 * i + 1]`. */
  offsets: Int32Array = USUAL_OFFSETS;

  /**
   * Accepts only a whole, well-formed array of bulk strings within the limits, which any server reads the same way.
   * Nothing else may be forwarded: a protocol error would close a link that other clients share.
   */
  parse(bytes: Buffer, start: number, end: number, maxCount: number, maxLength: number): boolean {
    // The shortest frame, `*1\r\n$0\r\n\r\n`, has ten bytes and each argument at least six.
    if (end - start < 10 || bytes[start] !== STAR) return false;
    let at = start + 1;
    let count = bytes[at++] - ZERO;
    if (count < 1 || count > 9) return false;
    for (let digit = bytes[at++] - ZERO; digit !== CR - ZERO; digit = bytes[at++] - ZERO) {
      if (digit < 0 || digit > 9 || at + 1 >= end || count > 1e8) return false;
      count = count * 10 + digit;
    }
    if (bytes[at++] !== LF || count > maxCount || count * 6 > end - at) return false;

    const offsets = count * 2 <= USUAL_OFFSETS.length ? USUAL_OFFSETS : new Int32Array(count * 2);
    for (let i = 0; i < count; i++) {
      if (end - at < 6 || bytes[at++] !== DOLLAR) return false;
      let length = bytes[at++] - ZERO;
      if (length < 0 || length > 9) return false;
      for (let digit = bytes[at++] - ZERO; digit !== CR - ZERO; digit = bytes[at++] - ZERO) {
        if (digit < 0 || digit > 9 || at + 1 >= end || length === 0 || length > 2e8) return false;
        length = length * 10 + digit;
      }
      if (bytes[at++] !== LF || length > maxLength || length + 2 > end - at) return false;
      offsets[2 * i] = at;
      at += length;
      offsets[2 * i + 1] = at;
      if (bytes[at++] !== CR || bytes[at++] !== LF) return false;
    }
    this.bytes = bytes;
    this.start = start;
    this.end = at;
    this.count = count;
    this.offsets = offsets;
    return true;
  }

  argument(index: number): string {
    return this.bytes.toString("latin1", this.offsets[2 * index], this.offsets[2 * index + 1]);
  }

  /** Case-insensitive, and cheap also when the argument is a large value. False past the last argument. */
  isWord(index: number, lowerCaseWord: string): boolean {
    const fits = index < this.count && this.offsets[2 * index + 1] - this.offsets[2 * index] === lowerCaseWord.length;
    return fits && this.argument(index).toLowerCase() === lowerCaseWord;
  }

  /** One that stays valid. A short one gets bytes of its own, or it would pin the read that it came in. */
  copy(): Frame {
    const { bytes, start, end } = this;
    const shared = 2 * (end - start) > bytes.length;
    // It is never released, so the bytes stay until they are collected.
    if (shared) this.chunk?.hold();
    const copy = new Frame();
    copy.bytes = shared ? bytes : copyOf(bytes, start, end);
    copy.start = shared ? start : 0;
    copy.end = copy.start + end - start;
    copy.count = this.count;
    copy.offsets = new Int32Array(2 * this.count);
    for (let at = 0; at < 2 * this.count; at++) copy.offsets[at] = this.offsets[at] - start + copy.start;
    return copy;
  }

  /** It leaves other frames valid, which parsing would not. */
  static of(args: string[]): Frame {
    return Frame.ofEncoded(encodeCommand(args));
  }

  /** The same, for bytes that are one well-formed request. */
  static ofEncoded(bytes: Buffer): Frame {
    let at = 0;
    const readHeader = (): number => {
      let value = 0;
      for (at++; bytes[at] !== CR; at++) value = value * 10 + bytes[at] - ZERO;
      at += 2;
      return value;
    };
    const frame = new Frame();
    frame.bytes = bytes;
    frame.end = bytes.length;
    frame.count = readHeader();
    frame.offsets = new Int32Array(2 * frame.count);
    for (let index = 0; index < frame.count; index++, at += 2) {
      const length = readHeader();
      frame.offsets[2 * index] = at;
      frame.offsets[2 * index + 1] = at += length;
    }
    return frame;
  }

  arguments(): string[] {
    const { bytes, offsets, start, end } = this;
    // Each decoding is a call into the runtime. A part keeps its whole text alive, so that must be short.
    const text = end - start <= SHORT_FRAME ? bytes.toString("latin1", start, end) : null;
    const all: string[] = [];
    for (let i = 0; i < this.count; i++)
      all.push(text === null ? this.argument(i) : text.slice(offsets[2 * i] - start, offsets[2 * i + 1] - start));
    return all;
  }
}

/** A command's arguments, or the command as it is sent. */
export type Encodable = Argument[] | Buffer;

export function digitsOf(count: number): number {
  let digits = 1;
  for (let limit = 10; limit <= count; limit *= 10) digits++;
  return digits;
}

/** Returns where the line ends. */
export function writeHeader(bytes: Buffer, start: number, type: number, count: number): number {
  const end = start + 1 + digitsOf(count);
  bytes[start] = type;
  for (let at = end - 1, rest = count; at > start; rest = Math.floor(rest / 10)) bytes[at--] = ZERO + (rest % 10);
  bytes[end] = CR;
  bytes[end + 1] = LF;
  return end + 2;
}

/** It writes the bytes itself: building a text and encoding that takes twice as long. */
export function encodeCommand(args: Encodable): Buffer {
  if (!Array.isArray(args)) return args;
  let size = "*\r\n".length + digitsOf(args.length);
  for (const arg of args) {
    const { length } = typeof arg === "number" ? String(arg) : arg;
    size += "$\r\n\r\n".length + digitsOf(length) + length;
  }
  const bytes = Buffer.allocUnsafeSlow(size);
  let at = writeHeader(bytes, 0, STAR, args.length);
  for (const arg of args) {
    const value = typeof arg === "number" ? String(arg) : arg;
    at = writeHeader(bytes, at, DOLLAR, value.length);
    at = typeof value === "string" ? copyText(value, bytes, at) : copyBytes(value, 0, value.length, bytes, at);
    bytes[at++] = CR;
    bytes[at++] = LF;
  }
  return bytes;
}
