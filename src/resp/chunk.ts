/** Smaller buffers live in the collector's own heap, and cannot be freed early. */
const WORTH_FREEING = 1024;

/**
 * The bytes of one read or cache entry, and a count of the replies that point into them.
 * Freeing them as soon as all are written lets the next read reuse memory that is still in the processor's cache.
 * Releasing is optional: a chunk with a reply that nobody releases is left to the collector.
 */
export class Chunk {
  declare readonly bytes: Buffer;
  declare holders: number;

  /** It starts with one holder, its maker. `bytes` must be the whole of its ArrayBuffer. */
  constructor(bytes: Buffer) {
    this.bytes = bytes;
    this.holders = 1;
  }

  hold(): this {
    this.holders++;
    return this;
  }

  release(): void {
    if (--this.holders === 0 && this.bytes.length >= WORTH_FREEING) (this.bytes.buffer as ArrayBuffer).transfer(0);
  }
}
