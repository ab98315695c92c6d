// The record never takes a database off its list: a proxy that has noted one writes to it without asking again. That
// only database 0 holds keys is therefore shown by a scan, and stays shown until a primary reports another's key.
import { notRun } from "../../backend/failures.ts";
import { PrivateLink } from "../../backend/private-link.ts";
import type { Shard } from "../../backend/shard.ts";
import type { Layout } from "../../keyspace/mapping.ts";
import { MARKER } from "../../keyspace/stored-names.ts";
import type { Argument } from "../../resp/frame.ts";
import type { Reply } from "../../resp/reply.ts";
import { shardsWithData, sum } from "../every-shard.ts";
import { type ProxyContext, perWorker } from "../proxy-context.ts";
import type { Selection } from "./selection.ts";
import { sizesWithoutReserved } from "./sizes.ts";
import { type Visitor, walk } from "./walk.ts";

/** How the stored names of other databases start. A node tries each on every write, so they are few. */
function headsOfOthers({ pins, pinnedDatabases }: Layout): string[] {
  const pinned = pins.length + pinnedDatabases.length > 0 ? [..."123456789"] : [];
  return [`${MARKER}d`, ...pinned.map((digit) => `${MARKER}p${digit}`)];
}

/** A link to each primary that reports a write to such a name, by any writer. It ends at the first report. */
class Watch {
  /** A scan that began after the links were open has found no such name. */
  scanned = false;
  readonly #links = new Map<Shard, PrivateLink>();

  constructor({ backend }: ProxyContext, heads: string[]) {
    const handshake = [["CLIENT", "TRACKING", "ON", "BCAST", ...heads.flatMap((head) => ["PREFIX", head])]];
    for (const shard of shardsWithData(backend)) {
      const link = new PrivateLink(backend, shard.primary, { protocol: 3, handshake });
      // A flush ends it too: that is all that a node reports when it loads another's data.
      link.onPush = link.onLost = () => this.end();
      this.#links.set(shard, link);
    }
  }

  get open(): boolean {
    return this.#links.size > 0;
  }

  async call(shard: Shard, args: Argument[]): Promise<Reply> {
    return this.#links.get(shard)?.call(args) ?? notRun("the shard is not watched");
  }

  /** Nodes report at the end of their loop, so only a further round trip shows that nothing was written until now. */
  async stillOpen(): Promise<boolean> {
    const replies = await Promise.all(this.#links.values().map((link) => link.call(["PING"])));
    if (replies.some((reply) => reply.isError)) this.end();
    return this.open;
  }

  end(): void {
    const links = [...this.#links.values()];
    this.#links.clear();
    for (const link of links) link.close();
  }
}

/** One worker's knowledge of whether the prefixed databases that the record lists are all empty. */
class SoleDatabase {
  /** Whether the next scan is worth a watch. */
  likely = true;
  readonly #proxy: ProxyContext;
  readonly #heads: string[];
  #watch: Watch | null = null;

  constructor(proxy: ProxyContext) {
    this.#proxy = proxy;
    this.#heads = headsOfOthers(proxy.mapping.layout);
    proxy.backend.onTopologyChange(() => this.#watch?.end());
  }

  get shown(): boolean {
    return this.#watch?.scanned === true && this.#watch.open;
  }

  /** The number of keys in database 0, or null when only a scan can tell. */
  async size(): Promise<number | null> {
    const watch = this.#watch;
    if (watch === null || !this.shown) return null;
    const sizes = await sizesWithoutReserved(this.#proxy, 0, (shard, args) => watch.call(shard, args)).catch(
      () => null,
    );
    return sizes !== null && (await watch.stillOpen()) ? sum(sizes) : null;
  }

  /** As `walk`, but it looks at every stored key, so that `size` can spare the next one. */
  async walk(selection: Selection, visitor: Visitor): Promise<void> {
    if (this.likely && !this.#watch?.open) this.#watch = new Watch(this.#proxy, this.#heads);
    const watch = this.#watch;
    await watch?.stillOpen();
    let alone = true;
    const nameOf = (stored: string): string | null => {
      if (alone && stored.startsWith(MARKER) && this.#heads.some((head) => stored.startsWith(head))) {
        alone = false;
        watch?.end();
      }
      return selection.nameOf(stored);
    };
    await walk(this.#proxy.backend, { ...selection, pattern: "*", nameOf }, visitor);
    // A watch that a write ended, or that the backend's user may not have, is not tried again at once.
    this.likely = alone && (!this.likely || watch?.open === true);
    if (watch !== null) watch.scanned = true;
  }
}

export const soleDatabaseOf = perWorker((proxy) => new SoleDatabase(proxy));
