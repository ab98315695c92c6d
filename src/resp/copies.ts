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
    this.filled = at + source.copy(this.bytes, at, start, end);
    return at;
  }
}

export const copies = new Copies();
