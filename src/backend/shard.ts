import type { Node } from "./node.ts";
import { FULL_WEIGHT, type ReplicaView, type ShardView } from "./topology.ts";

/** A primary and its replicas. The object outlives a failover. */
export class Shard {
  declare primary: Node;
  replicas: Node[] = [];
  /** A replica must have caught up past this probe round, in which the shard's slots or primary last changed. */
  settledRound = -1;
  /** Each node appears in proportion to its weight, evenly spaced. */
  #wheel: Node[] = [];
  #turn = 0;

  constructor(
    public index: number,
    public view: ShardView,
  ) {}

  /** Call after the nodes or their weights change. */
  weigh(): void {
    const entries = [this.primary, ...this.replicas].map((node) => ({
      node,
      weight: node === this.primary ? FULL_WEIGHT : (node.view as ReplicaView).weight,
    }));
    const wheel: Node[] = [];
    for (let step = 1; step <= FULL_WEIGHT; step++) {
      for (const { node, weight } of entries) if ((step * weight) % FULL_WEIGHT < weight) wheel.push(node);
    }
    this.#wheel = wheel;
  }

  nextReader(): Node {
    if (++this.#turn >= this.#wheel.length) this.#turn = 0;
    return this.#wheel[this.#turn];
  }

  /** Whether `node` may serve a read for a client whose last write here was answered in `writeRound`. */
  canRead(node: Node, writeRound: number): boolean {
    if (node === this.primary) return true;
    const { weight, syncedRound } = node.view as ReplicaView;
    // A replica knows nothing of a migration, and would answer nil for a key that has just left.
    return (
      weight > 0 && syncedRound > writeRound && syncedRound > this.settledRound && this.view.migrating.length === 0
    );
  }
}
