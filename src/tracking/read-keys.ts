// The default mode, OPTIN and OPTOUT: each key that a client has read is watched until its next change.
import type { Watcher } from "../backend/key-watch.ts";
import { Count } from "../metrics/counters.ts";
import { DistinctNames } from "../metrics/distinct-names.ts";
import type { Reply } from "../resp/reply.ts";
import type { Invocation, Key } from "../session/invocation.ts";
import { type ProxyContext, perWorker } from "../session/proxy-context.ts";
import { every } from "../threads/scheduler.ts";
import type { ChangeListener, Invalidate } from "./messages.ts";

/** What one worker may hold for all its clients. */
const TABLE_BYTES = 64 * 1024 * 1024;
const ENTRY_OVERHEAD = 512;
/** As in Redis, the table may pass `tracking_table_max_keys` for a moment. */
const KEY_LIMIT_CHECK_MS = 100;

class Entry implements Watcher {
  /** Until a node watches it. Resolves with the error, if none does. */
  arming: Promise<Reply | undefined> | null = null;

  constructor(
    readonly owner: ReadKeys,
    readonly key: Key,
  ) {}

  onChange(): void {
    this.owner.onChange(this);
  }
}

interface Table {
  /** Oldest first. */
  entries: Set<Entry>;
  bytes: number;
  keys: DistinctNames;
  clients: Set<ReadKeys>;
}

const tableOf = perWorker(({ keyWatch, counters, settings, backend }): Table => {
  const clients = new Set<ReadKeys>();
  keyWatch.onReset(() => {
    for (const client of clients) if (client.entries.size > 0) client.invalidateAll();
  });
  const keys = new DistinctNames(counters, Count.tracking_total_keys);
  const table: Table = { entries: new Set(), bytes: 0, keys, clients };
  const isFull = (): boolean => keys.size > (settings.tracking_table_max_keys || keys.size);
  every(KEY_LIMIT_CHECK_MS, () => evictWhile(table, isFull), backend.closed);
  return table;
});

/** As Redis does with a full table: the oldest keys are reported as changed. A batch at a time keeps it linear. */
function evictWhile({ entries }: Table, isFull: () => boolean): void {
  for (const entry of entries) {
    if (!isFull()) return;
    entry.owner.report(entry);
  }
}

function weightOf({ name, stored }: Key): number {
  return ENTRY_OVERHEAD + name.length + stored.length;
}

export class ReadKeys implements ChangeListener {
  withholds: ChangeListener["withholds"] = null;
  readonly #proxy: ProxyContext;
  readonly #invalidate: Invalidate;
  readonly #table: Table;
  /** By stored name. Like Redis's own table, it does not tell the backend's databases apart. */
  readonly entries = new Map<string, Entry>();

  constructor(proxy: ProxyContext, invalidate: Invalidate) {
    this.#proxy = proxy;
    this.#invalidate = invalidate;
    this.#table = tableOf(proxy);
    this.#table.clients.add(this);
  }

  async arm({ keys, names }: Invocation): Promise<Reply | undefined> {
    const entries = keys.map((key) => this.entries.get(key.stored) ?? this.#watch(key, names.backendDatabase));
    this.#keepWithinLimit();
    return (await Promise.all(entries.map(({ arming }) => arming))).find(Boolean) ?? undefined;
  }

  armsAtOnce({ keys }: Invocation): boolean {
    // First, as it could take out an entry of this very read.
    this.#keepWithinLimit();
    return keys.every((key) => {
      const known = this.entries.get(key.stored);
      if (known !== undefined) return known.arming === null;
      const entry = new Entry(this, key);
      const hasJoined = this.#proxy.keyWatch.join(key.stored, entry);
      if (hasJoined) this.#add(entry);
      return hasJoined;
    });
  }

  covers({ keys }: Invocation): boolean {
    return keys.some((key) => this.entries.has(key.stored));
  }

  /** A node sends an invalidation before any later reply on the same link. */
  catchUp({ keys, names }: Invocation): Promise<unknown> {
    return Promise.all(
      keys.map(({ slot, stored }) => {
        const entry = this.entries.get(stored);
        return entry && this.#proxy.keyWatch.watch(slot, names.backendDatabase, stored, entry);
      }),
    );
  }

  invalidateAll(): void {
    for (const entry of this.entries.values()) this.#remove(entry);
    this.#invalidate(null);
  }

  close(): void {
    for (const entry of this.entries.values()) this.#remove(entry);
    this.#table.clients.delete(this);
  }

  #keepWithinLimit(): void {
    const table = this.#table;
    if (table.bytes > TABLE_BYTES) evictWhile(table, () => table.bytes > TABLE_BYTES * 0.98);
  }

  #watch(key: Key, backendDatabase: number): Entry {
    const entry = new Entry(this, key);
    this.#add(entry);
    entry.arming = this.#proxy.keyWatch.watch(key.slot, backendDatabase, key.stored, entry).then((ttl) => {
      if (ttl.isError) this.#remove(entry);
      else entry.arming = null;
      return ttl.isError ? ttl : undefined;
    });
    return entry;
  }

  #add(entry: Entry): void {
    this.entries.set(entry.key.stored, entry);
    this.#table.entries.add(entry);
    this.#count(entry.key, 1);
  }

  #remove(entry: Entry): boolean {
    if (!this.#table.entries.delete(entry)) return false;
    this.#count(entry.key, -1);
    this.entries.delete(entry.key.stored);
    this.#proxy.keyWatch.unwatch(entry.key.stored, entry);
    return true;
  }

  onChange(entry: Entry): void {
    if (this.withholds?.(entry.key.stored)) this.#remove(entry);
    else this.report(entry);
  }

  report(entry: Entry): void {
    if (this.#remove(entry)) this.#invalidate([entry.key.name]);
  }

  #count(key: Key, change: 1 | -1): void {
    this.#table.bytes += change * weightOf(key);
    this.#table.keys.count(key.stored, change);
    this.#proxy.counters.add(Count.tracking_total_items, change);
  }
}
