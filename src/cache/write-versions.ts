const BUCKETS = 65536;
const EVERYTHING = BUCKETS;

/**
 * How often the keys of each hash bucket have been written, in memory that all workers share.
 * A version rises before its write is answered, so nobody who has seen that answer can be given an older entry.
 */
export class WriteVersions {
  readonly #versions: Int32Array;

  constructor(memory: SharedArrayBuffer) {
    this.#versions = new Int32Array(memory);
  }

  static allocate(): SharedArrayBuffer {
    return new SharedArrayBuffer((BUCKETS + 1) * Int32Array.BYTES_PER_ELEMENT);
  }

  raise(keyHash: number): void {
    Atomics.add(this.#versions, keyHash & (BUCKETS - 1), 1);
  }

  raiseAll(): void {
    Atomics.add(this.#versions, EVERYTHING, 1);
  }

  /** Differs after any write to one of the keys. */
  stamp(keys: { hash: number }[]): number {
    const versions = this.#versions;
    // Plain loads are enough: between a write's answer and a read that knows of it lie two system calls.
    let sum = versions[EVERYTHING];
    for (let i = 0; i < keys.length; i++) sum = (sum + versions[keys[i].hash & (BUCKETS - 1)]) | 0;
    return sum;
  }
}
