import { Chunk } from "../resp/chunk.ts";

/** Memory that many reads share, one behind the other. Only while nobody holds any of them is it written again. */
export class Slab {
  chunk: Chunk;
  /** Where the next read goes. */
  filled = 0;
  readonly #size: number;
  readonly #leastRoom: number;

  constructor(size: number, leastRoom: number) {
    this.#size = size;
    this.#leastRoom = leastRoom;
    this.chunk = new Chunk(Buffer.allocUnsafeSlow(size));
  }

  /** Returns how many bytes the next read may have. */
  makeRoom(): number {
    if (this.chunk.holders === 1) {
      this.filled = 0;
    } else if (this.#size - this.filled < this.#leastRoom) {
      this.chunk.release();
      this.chunk = new Chunk(Buffer.allocUnsafeSlow(this.#size));
      this.filled = 0;
    }
    return this.#size - this.filled;
  }
}
