import { type Pointer, ptr } from "bun:ffi";
import { Chunk } from "../resp/chunk.ts";

/** Memory that many reads share, one behind the other. Only while nobody holds any of them is it written again. */
export class Slab {
  declare readonly size: number;
  declare readonly leastRoom: number;
  declare chunk: Chunk;
  declare address: number;
  declare filled: number;

  constructor(size: number, leastRoom: number) {
    this.size = size;
    this.leastRoom = leastRoom;
    this.#renew();
  }

  /** Returns where the next read goes. */
  makeRoom(): number {
    if (this.chunk.holders === 1) {
      this.filled = 0;
    } else if (this.size - this.filled < this.leastRoom) {
      this.chunk.release();
      this.#renew();
    }
    return this.filled;
  }

  addressOf(offset: number): Pointer {
    return (this.address + offset) as Pointer;
  }

  /** Notes a read of `length` bytes, and returns the chunk that has them. */
  fill(length: number): Chunk {
    this.filled += length;
    return this.chunk;
  }

  #renew(): void {
    this.chunk = new Chunk(Buffer.allocUnsafeSlow(this.size));
    this.address = ptr(this.chunk.bytes);
    this.filled = 0;
  }
}
