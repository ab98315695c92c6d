// QUERYCACHE: what the caches of all workers hold, and how they fare.
import { currentRanking } from "../cache/hot-ranking.ts";
import { Count, type Counters } from "../metrics/counters.ts";
import { array, error } from "../resp/replies.ts";
import type { Reply } from "../resp/reply.ts";
import { every } from "../threads/beat.ts";
import { Topic } from "../threads/topic.ts";
import { noPermission } from "./accounts.ts";
import type { Invocation } from "./invocation.ts";
import { isWord } from "./key-positions.ts";
import { Access, alone, type Family } from "./policy.ts";
import { perWorker } from "./proxy-context.ts";

const SNAPSHOT_MS = 250;
const SNAPSHOTS = 5;
const HOT_KEYS_SHOWN = 100;

const listKeys = new Topic<void, [database: number, key: string][]>("cache.keys");
const listEntries = new Topic<void, [database: number, request: string, remainingMs: number][]>("cache.entries");

interface Snapshot {
  at: number;
  stores: number;
  lookups: number;
  hits: number;
}

/** Rates over about the last second. The hit rate is that of the last second in which there were lookups. */
class Rates {
  readonly #counters: Counters;
  readonly #snapshots: Snapshot[];
  #hitRate = 0;

  constructor(counters: Counters) {
    this.#counters = counters;
    this.#snapshots = [this.#snapshot()];
    every(SNAPSHOT_MS, () => {
      const now = this.#snapshot();
      if (now.lookups > this.#snapshots[this.#snapshots.length - 1].lookups) this.#hitRate = this.current().hitRate;
      if (this.#snapshots.push(now) > SNAPSHOTS) this.#snapshots.shift();
    });
  }

  current(): { stores: number; lookups: number; hitRate: number } {
    const [then, now] = [this.#snapshots[0], this.#snapshot()];
    const seconds = Math.max(1, (now.at - then.at) / 1000);
    const lookups = now.lookups - then.lookups;
    const hitRate = lookups > 0 ? (100 * (now.hits - then.hits)) / lookups : this.#hitRate;
    return { stores: (now.stores - then.stores) / seconds, lookups: lookups / seconds, hitRate };
  }

  #snapshot(): Snapshot {
    // Hits are read first, so that another worker's progress cannot make them outnumber the lookups.
    const hits = this.#counters.total(Count.cache_hits_total);
    const lookups = this.#counters.total(Count.cache_lookups_total);
    return { at: performance.now(), stores: this.#counters.total(Count.cache_stores_total), lookups, hits };
  }
}

const ratesOf = perWorker(({ counters }) => new Rates(counters));

function info({ proxy }: Invocation): Reply {
  const { stores, lookups, hitRate } = ratesOf(proxy).current();
  const { counters } = proxy;
  return array([
    `put_qps:${stores.toFixed(2)}`,
    `get_qps:${lookups.toFixed(2)}`,
    `hit_rate:${hitRate.toFixed(2)}`,
    `memory_size:${counters.total(Count.cache_memory_bytes)}`,
    `query_count:${counters.total(Count.cache_entries)}`,
    `bandwidth_limit_query_cnt:${counters.total(Count.cache_bandwidth_throttles_total)}`,
    `qps_limit_query_cnt:${counters.total(Count.cache_qps_throttles_total)}`,
  ]);
}

const LISTINGS: Record<string, (invocation: Invocation) => Promise<Reply>> = {
  async keys() {
    const all = (await listKeys.askWorkers()).flat();
    return array(Array.from(new Map(all.map((pair) => [pair.join(" "), pair])).values(), array));
  },
  async listall() {
    return array((await listEntries.askWorkers()).flat().map(array));
  },
  async hotkeys() {
    const ranking = await currentRanking.askMain();
    return array(ranking.slice(0, HOT_KEYS_SHOWN).map(({ database, key, rate }) => array([database, key, rate])));
  },
};

function queryCache(invocation: Invocation): Reply | Promise<Reply> {
  const { args, session } = invocation;
  if (isWord(args[1], "info")) return info(invocation);
  const name = Object.keys(LISTINGS).find((listing) => isWord(args[1], listing));
  if (name === undefined) return error("ERR unknown subcommand. Try QUERYCACHE INFO, KEYS, LISTALL or HOTKEYS.");
  // They show the keys and requests of every client and database.
  return session.access < Access.admin ? noPermission(session, `querycache|${name}`) : LISTINGS[name](invocation);
}

export const queryCacheCommands: Family = {
  policies: { querycache: alone(queryCache, { arity: 2, note: "INFO, KEYS, LISTALL and HOTKEYS of the query cache" }) },
  start(proxy) {
    const { cache } = proxy;
    ratesOf(proxy);
    listKeys.serve(() =>
      cache.entries.flatMap(({ query }) => query.keys.map(({ name }): [number, string] => [query.database, name])),
    );
    listEntries.serve(() =>
      cache.entries.map(({ query, expiresAt }) => [
        query.database,
        query.request.toString("latin1"),
        Math.max(0, Math.floor(expiresAt - performance.now())),
      ]),
    );
  },
};
