// INFO's keyspace lines, where the backend's own count reserved keys, or several databases as one.
import { sum } from "../every-shard.ts";
import type { ProxyContext } from "../proxy-context.ts";
import { countsAreSeparate, countsWereSeparate } from "../scan/dbsize.ts";
import { sizesWithoutReserved } from "../scan/sizes.ts";
import { soleDatabaseOf } from "../scan/sole-database.ts";
import { censusOf, countDatabases } from "./census.ts";
import { parseParts, renderParts, type Sections } from "./info-merge.ts";

type Lines = Map<number, Record<string, number>>;

/** Up to this many keys, `INFO keyspace` counts them there and then. */
const FEW_KEYS = 10_000;
/** Any other INFO does so up to this many, and only if their number has changed: every new client sends one. */
const VERY_FEW_KEYS = 1000;
/** How long INFO waits for a count in the background before it gives the last one. */
const PATIENCE_MS = 25;

function withKeys(line: Record<string, number>, keys: number): Record<string, number> {
  return { ...line, keys, expires: Math.min(line.expires, keys) };
}

async function withoutReserved(proxy: ProxyContext, stored: Lines, askedFor: boolean): Promise<Lines> {
  const corrected = Array.from(stored, async ([database, line]) => {
    // Beyond database 0 only a move in progress has reserved keys, which is not worth a call on every connect.
    const keys = database === 0 || askedFor ? sum(await sizesWithoutReserved(proxy, database)) : line.keys;
    return [database, withKeys(line, keys)] as const;
  });
  return new Map(await Promise.all(corrected));
}

async function userLines(proxy: ProxyContext, stored: Lines, askedFor: boolean): Promise<Lines> {
  if (countsAreSeparate(proxy)) {
    const lines = await withoutReserved(proxy, stored, askedFor);
    if (!askedFor || (await countsWereSeparate(proxy))) return lines;
  }
  const all = stored.get(0);
  if (all === undefined) return stored;
  const census = censusOf(proxy);
  const keys = await soleDatabaseOf(proxy).size();
  if (keys !== null) {
    census.forget();
    return new Map([[0, withKeys(all, keys)]]);
  }
  const atOnce = askedFor ? all.keys <= FEW_KEYS : all.keys <= VERY_FEW_KEYS && all.keys !== census.storedKeys;
  if (atOnce) census.counts = await countDatabases(proxy, all.expires > 0);
  else await Promise.race([census.update(all.expires > 0), Bun.sleep(PATIENCE_MS)]);
  census.storedKeys = all.keys;
  // Newer servers have further fields, which cannot be told apart by database.
  const blank = Object.fromEntries(Object.keys(all).map((name) => [name, 0]));
  return new Map(Array.from(census.counts ?? [], ([database, count]) => [database, { ...blank, ...count }]));
}

/** Unless the section was asked for by name, a shard that fails now only takes it out. */
export async function showOnlyUserKeys(proxy: ProxyContext, sections: Sections, askedFor: boolean): Promise<void> {
  const section = sections.get("Keyspace");
  if (section === undefined || proxy.mapping.transparent) return;
  const stored = new Map(Array.from(section, ([name, value]) => [Number(name.slice("db".length)), parseParts(value)]));
  try {
    const lines = await userLines(proxy, stored, askedFor);
    section.clear();
    for (const [database, line] of [...lines].sort(([a], [b]) => a - b)) {
      if (line.keys > 0 && database < proxy.mapping.layout.databases) section.set(`db${database}`, renderParts(line));
    }
  } catch (thrown) {
    if (askedFor) throw thrown;
    sections.delete("Keyspace");
  }
}
