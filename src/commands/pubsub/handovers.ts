import type { Backend } from "../../backend/backend.ts";
import type { Node } from "../../backend/node.ts";
import { DEMOTION_GRACE_MS } from "../../backend/shared-link.ts";
import { SLOT_COUNT } from "../../backend/slot.ts";
import { perWorker } from "../proxy-context.ts";

/** Enough to connect and subscribe. */
export const SETTLE_MS = 50;
/** Shorter than the time for which a private link outlives its node's demotion. */
const OVERLAP_MS = DEMOTION_GRACE_MS - 100;
/** For how long after that the new node may still repeat what the old one has delivered. */
const ECHO_MS = 1000;

/** Slots that passed from one node to another, by resharding or by a failover. */
export interface Handover {
  from: Node;
  to: Node;
  isFailover: boolean;
  startedAt: number;
  /** While "overlap", subscriptions stay on both nodes, and the old one's copies are delivered. */
  phase: "overlap" | "echo" | "over";
}

/** Whose copy of a message counts, for one worker. */
export class Handovers {
  /** Called when subscriptions may belong elsewhere, and when a handover enters its next phase. */
  readonly followers = new Set<() => void>();
  readonly #backend: Backend;
  readonly #owners: (Node | null)[];
  readonly #bySlot = new Map<number, Handover>();
  #failovers: Handover[] = [];

  constructor(backend: Backend) {
    this.#backend = backend;
    this.#owners = Array.from({ length: SLOT_COUNT }, (_, slot) => backend.ownerOf(slot));
    backend.onTopologyChange(() => this.#review());
  }

  /** A slot that nobody serves stays with its last owner, which still hears what is published. */
  ownerOf(slot: number): Node | null {
    const owner = this.#backend.ownerOf(slot);
    // A redirect changes an owner before the topology does.
    if (owner !== null && owner !== this.#owners[slot]) this.#review();
    return this.#owners[slot];
  }

  ofSlot(slot: number): Handover | undefined {
    return this.#bySlot.get(slot);
  }

  /** How much longer subscribers get to reach the slot's new owner, before anything is published there. */
  settlingMs(slot: number): number {
    this.ownerOf(slot);
    const handover = this.#bySlot.get(slot);
    return handover === undefined ? 0 : Math.max(0, handover.startedAt + SETTLE_MS - performance.now());
  }

  failoverOf(node: Node): Handover | undefined {
    return this.#failovers.findLast(({ from, to }) => node === from || node === to);
  }

  #review(): void {
    const begun: Handover[] = [];
    this.#owners.forEach((from, slot) => {
      const to = this.#backend.ownerOf(slot);
      if (to === null || to === from) return;
      this.#owners[slot] = to;
      if (from === null) return;
      let handover = begun.find((each) => each.from === from && each.to === to);
      if (handover === undefined) {
        handover = { from, to, isFailover: from.shard === to.shard, startedAt: performance.now(), phase: "overlap" };
        begun.push(handover);
        if (handover.isFailover) this.#failovers.push(handover);
      }
      this.#bySlot.set(slot, handover);
    });
    queueMicrotask(() => this.#tell());
    if (begun.length === 0) return;
    setTimeout(() => this.#advance(begun, "echo"), OVERLAP_MS);
    setTimeout(() => this.#advance(begun, "over"), OVERLAP_MS + ECHO_MS);
  }

  #advance(handovers: Handover[], phase: Handover["phase"]): void {
    for (const handover of handovers) handover.phase = phase;
    for (const [slot, handover] of this.#bySlot) if (handover.phase === "over") this.#bySlot.delete(slot);
    this.#failovers = this.#failovers.filter((handover) => handover.phase !== "over");
    this.#tell();
  }

  #tell(): void {
    for (const follow of this.followers) follow();
  }
}

export const handoversOf = perWorker(({ backend }) => new Handovers(backend));
