// Counts the keys of every prefixed database, for INFO, without making INFO wait for a long scan.
import { REPEATABLE } from "../../backend/call.ts";
import { orThrow } from "../../resp/replies.ts";
import { sum } from "../every-shard.ts";
import { type ProxyContext, perWorker } from "../proxy-context.ts";
import type { Selection } from "../scan/selection.ts";
import { soleDatabaseOf } from "../scan/sole-database.ts";

type DatabaseCount = { keys: number; expires: number; avg_ttl: number };
type Counts = Map<number, DatabaseCount>;

/** Asking for a TTL counts as a keyspace hit, so beyond this many keys a database's TTLs are estimated. */
const SAMPLE = 200;
/** A count is followed by a rest this many times as long, for each worker. */
const REST = 20;
const LEAST_REST_MS = 1000;

interface Tally {
  keys: number;
  sample: string[];
}

async function summarize(
  { backend, mapping }: ProxyContext,
  { keys, sample }: Tally,
  anyExpire: boolean,
): Promise<DatabaseCount> {
  const asked = (anyExpire ? sample : []).map((key) =>
    backend.call(mapping.slotOfStored(key), ["PTTL", key], { flags: REPEATABLE }),
  );
  const ttls = (await Promise.all(asked)).map((reply) => orThrow(reply).integer).filter((ttl) => ttl >= 0);
  return {
    keys,
    expires: Math.round((keys * ttls.length) / sample.length),
    avg_ttl: Math.round(sum(ttls) / ttls.length) || 0,
  };
}

export async function countDatabases(proxy: ProxyContext, anyExpire: boolean): Promise<Counts> {
  const tallies = new Map<number, Tally>();
  const everyKey: Selection = {
    backendDatabase: 0,
    pattern: "*",
    type: null,
    expiredToo: true,
    nameOf: (stored) => stored,
  };
  await soleDatabaseOf(proxy).walk(everyKey, {
    visit(storedKeys) {
      for (const stored of storedKeys) {
        const found = proxy.mapping.visible(0, stored);
        if (found === null) continue;
        const tally = tallies.getOrInsertComputed(found.database, () => ({ keys: 0, sample: [] }));
        const at = tally.keys++ < SAMPLE ? tally.sample.length : Math.floor(Math.random() * tally.keys);
        if (at < SAMPLE) tally.sample[at] = stored;
      }
    },
    restart: () => tallies.clear(),
  });
  const counts: Counts = new Map();
  for (const [database, tally] of tallies) counts.set(database, await summarize(proxy, tally, anyExpire));
  return counts;
}

/** Counts only while somebody asks. */
class Census {
  counts: Counts | null = null;
  /** The backend's own total at the last INFO. */
  storedKeys = 0;
  readonly #proxy: ProxyContext;
  #running: Promise<void> | null = null;
  #dueAt = 0;

  constructor(proxy: ProxyContext) {
    this.#proxy = proxy;
  }

  /** While no count is needed, the last one only gets older. */
  forget(): void {
    this.counts = null;
    this.storedKeys = 0;
    this.#dueAt = 0;
  }

  /** Starts a count if one is due, and resolves when none is running. A failed one leaves the last counts. */
  async update(anyExpire: boolean): Promise<void> {
    if (this.#running === null && performance.now() >= this.#dueAt) this.#running = this.#count(anyExpire);
    await this.#running;
  }

  async #count(anyExpire: boolean): Promise<void> {
    const start = performance.now();
    this.counts = await countDatabases(this.#proxy, anyExpire).catch(() => this.counts);
    const now = performance.now();
    this.#dueAt = now + Math.max(LEAST_REST_MS, (now - start) * REST * this.#proxy.settings.workers);
    this.#running = null;
  }
}

export const censusOf = perWorker((proxy) => new Census(proxy));
