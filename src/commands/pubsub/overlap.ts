import { Queue } from "../../resp/queue.ts";
import type { Handover } from "./handovers.ts";
import type { Message } from "./source.ts";

/** A copy that comes this soon after the start may have had its twin before the start. */
const EARLY_MS = 100;

interface Copy {
  early: boolean;
  deliver: (() => void) | null;
  /** Its place among the new node's copies that the cluster passes to every node. Infinity for any other. */
  position: number;
}

/** Copies whose twins have not come yet, by content. Equal messages pair up in order. */
class Unpaired {
  readonly #copies = new Map<string, Queue<Copy>>();

  add(identity: string, copy: Copy): void {
    this.#copies.getOrInsertComputed(identity, () => new Queue()).push(copy);
  }

  take(identity: string): Copy | undefined {
    const copies = this.#copies.get(identity);
    const copy = copies?.shift();
    if (copies?.length === 0) this.#copies.delete(identity);
    return copy;
  }
}

function identityOf({ sourceId, channel, payload }: Message): string {
  return `${Bun.hash(payload.payload)} ${channel.length} ${channel}${sourceId}`;
}

/**
 * Splices one client's messages from two nodes that both hear them, one a little later than the other. Messages carry
 * no number, so copies are paired by content: the old node's are delivered, and then those of the new one that are left.
 */
export class Overlap {
  readonly #handover: Handover;
  readonly #delivered = new Unpaired();
  readonly #heard = new Unpaired();
  /** What `#heard` holds, in order of arrival. */
  readonly #waiting = new Set<Copy>();
  #switched = false;
  #positions = 0;
  /** The old node has been seen to keep up as far as this position. */
  #pairedUpTo = 0;

  constructor(handover: Handover) {
    this.#handover = handover;
  }

  fromOld(message: Message, deliver: () => void): void {
    if (this.#switched) return;
    const identity = identityOf(message);
    const twin = this.#heard.take(identity);
    if (twin === undefined) {
      this.#delivered.add(identity, { early: this.#early, deliver: null, position: Infinity });
    } else {
      this.#waiting.delete(twin);
      this.#notePair(twin.position);
    }
    deliver();
  }

  /** `expected` says that the old node has the same subscription, and `broadcast` that every node hears the message. */
  fromNew(message: Message, deliver: () => void, expected: boolean, broadcast: boolean): void {
    const position = broadcast ? ++this.#positions : Infinity;
    const identity = identityOf(message);
    let twin = this.#delivered.take(identity);
    // What was delivered before the new node was listened to has no twin, and must not swallow a message like it.
    while (twin?.early && performance.now() - this.#handover.startedAt > EARLY_MS * 3) {
      twin = this.#delivered.take(identity);
    }
    if (twin !== undefined) return this.#notePair(position);
    if (this.#switched || !expected) return deliver();
    const copy = { early: this.#early, deliver, position };
    this.#heard.add(identity, copy);
    this.#waiting.add(copy);
  }

  /** An early copy that is still unpaired was delivered before the start, if the old node is known to have kept up. */
  switchOver(oldKeptUp: boolean): void {
    this.#switched = true;
    const waiting = [...this.#waiting];
    this.#waiting.clear();
    for (const { early, deliver, position } of waiting) {
      if (!(early && (oldKeptUp || position < this.#pairedUpTo))) deliver?.();
    }
  }

  #notePair(position: number): void {
    if (position !== Infinity) this.#pairedUpTo = Math.max(this.#pairedUpTo, position);
  }

  get #early(): boolean {
    return performance.now() - this.#handover.startedAt < EARLY_MS;
  }
}
