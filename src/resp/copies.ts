const PAGE = 16 * 1024;
export const SMALL_COPY = 4 * 1024;

/** Small copies share a page, since a buffer for each costs more than the copying. A page is never written twice. */
class Copies {
  declare bytes: Buffer;
  declare filled: number;

  constructor() {
    this.bytes = Buffer.allocUnsafeSlow(PAGE);
    this.filled = 0;
  }

  /** Returns where the copy starts in what is then `this.bytes`. */
  add(source: Buffer, start: number, end: number): number {
    if (this.filled + end - start > PAGE) {
      this.bytes = Buffer.allocUnsafeSlow(PAGE);
      this.filled = 0;
    }
    const at = this.filled;
    this.filled = copyBytes(source, start, end, this.bytes, at);
    return at;
  }
}

export const copies = new Copies();

/** Up to this size, a loop is faster than a call into the runtime. */
const LONGEST_LOOP = 64;

/** Returns where the copy ends in `target`. */
export function copyBytes(source: Buffer, start: number, end: number, target: Buffer, offset: number): number {
  const shift = offset - start;
  if (end - start > LONGEST_LOOP || end - start < 4) return offset + source.copy(target, offset, start, end);
  for (let at = start; at < end - 4; at += 4) target.writeInt32LE(source.readInt32LE(at), at + shift);
  // The last word may overlap the one before it.
  target.writeInt32LE(source.readInt32LE(end - 4), end - 4 + shift);
  return end + shift;
}
