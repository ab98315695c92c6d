/** Below this, freeing costs more than it saves. */
const WORTH_FREEING = 8 * 1024;

/**
 * The bytes of one read, and a count of the replies that point into them.
 * Freeing them as soon as all are written lets the next read reuse memory that is still in the processor's cache.
 * Releasing is optional: a chunk with a reply that nobody releases is left to the collector.
 */
export class Chunk {
  declare readonly bytes: Buffer;
  declare holders: number;

  /** It starts with one holder, the reader. */
  constructor(bytes: Buffer) {
    this.bytes = bytes;
    this.holders = 1;
  }

  release(): void {
    if (--this.holders === 0 && this.bytes.length >= WORTH_FREEING) (this.bytes.buffer as ArrayBuffer).transfer(0);
  }
}
