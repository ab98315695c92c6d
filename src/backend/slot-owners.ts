import type { Node } from "./node.ts";
import { SLOT_COUNT } from "./slot.ts";

const RUN_BITS = 6;
const RUN = 1 << RUN_BITS;

/**
 * The primary of each slot. A table of all slots does not stay in the processor's cache, and a miss there was a
 * quarter of the proxy's own time, so runs of slots with one owner are looked up in a small table first.
 */
export class SlotOwners {
  readonly #bySlot = new Array<Node | null>(SLOT_COUNT).fill(null);
  /** Null where the slots of the run differ. */
  readonly #byRun = new Array<Node | null>(SLOT_COUNT / RUN).fill(null);

  get(slot: number): Node | null {
    return this.#byRun[slot >> RUN_BITS] ?? this.#bySlot[slot];
  }

  set(slot: number, owner: Node | null): void {
    this.#bySlot[slot] = owner;
    const first = slot & ~(RUN - 1);
    let last = first + RUN - 1;
    while (last >= first && this.#bySlot[last] === owner) last--;
    this.#byRun[slot >> RUN_BITS] = last < first ? owner : null;
  }
}
