import { Count, type Counters } from "../metrics/counters.ts";

/** With one every quarter of a second, the oldest is a little over a second old. */
const SNAPSHOTS = 5;

interface Snapshot {
  at: number;
  stores: number;
  lookups: number;
  hits: number;
}

/** Over all workers and about the last second. The hit rate is that of the last second in which there were lookups. */
export class Rates {
  readonly #counters: Counters;
  #snapshots: Snapshot[];
  #hitRate = 0;

  constructor(counters: Counters) {
    this.#counters = counters;
    this.#snapshots = [this.#snapshot()];
  }

  current(): { stores: number; lookups: number; hitRate: number } {
    const [then, now] = [this.#snapshots[0], this.#snapshot()];
    const seconds = Math.max(1, (now.at - then.at) / 1000);
    const lookups = now.lookups - then.lookups;
    const hitRate = lookups > 0 ? (100 * (now.hits - then.hits)) / lookups : this.#hitRate;
    return { stores: (now.stores - then.stores) / seconds, lookups: lookups / seconds, hitRate };
  }

  advance(): void {
    const now = this.#snapshot();
    if (now.lookups > this.#snapshots[this.#snapshots.length - 1].lookups) this.#hitRate = this.current().hitRate;
    if (this.#snapshots.push(now) > SNAPSHOTS) this.#snapshots.shift();
  }

  /** For when the calls of `advance` begin or end. */
  restart(): void {
    this.advance();
    this.#snapshots = this.#snapshots.slice(-1);
  }

  #snapshot(): Snapshot {
    // Hits are read first, so that another worker's progress cannot make them outnumber the lookups.
    const hits = this.#counters.total(Count.cache_hits_total);
    const lookups = this.#counters.total(Count.cache_lookups_total);
    return { at: performance.now(), stores: this.#counters.total(Count.cache_stores_total), lookups, hits };
  }
}
