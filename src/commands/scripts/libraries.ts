// Keeps every shard's function libraries the same, and wrapped.
import type { Shard } from "../../backend/shard.ts";
import { isWrappedLibrary } from "../../keyspace/script-wrapper.ts";
import { log } from "../../metrics/log.ts";
import type { Value } from "../../resp/reply.ts";
import { askShard } from "../every-shard.ts";
import { type ProxyContext, perWorker } from "../proxy-context.ts";
import { wrapperOf } from "./wrapper.ts";

/** Longer than a FUNCTION DELETE takes to reach all shards, so that one under way is not taken for a gap. */
const SECOND_LOOK_MS = 100;

interface Repair {
  shard: Shard;
  code: string;
  /** The shard has the library, but as a direct client or FUNCTION RESTORE gave it. */
  replaces: boolean;
}

function field(flat: Value[], name: string): string {
  return flat[flat.findIndex((item, at) => at % 2 === 0 && item === name) + 1] as string;
}

class Libraries {
  readonly #proxy: ProxyContext;
  /** Each shard had every library at the last look, and neither the topology nor the libraries have changed since. */
  settled = false;

  constructor(proxy: ProxyContext) {
    this.#proxy = proxy;
  }

  /** Copies libraries to the shards that lack them, and wraps those that came another way. Rejects with an ErrorReply. */
  async spread(): Promise<void> {
    const first = await this.#repairs();
    if (first.length > 0) await Bun.sleep(SECOND_LOOK_MS);
    for (const { shard, code, replaces } of first.length > 0 ? await this.#repairs() : []) {
      if (!first.some((earlier) => earlier.shard === shard && earlier.code === code)) continue;
      const wrapped = isWrappedLibrary(code) ? code : wrapperOf(this.#proxy).library(code);
      const args = ["FUNCTION", "LOAD", ...(replaces ? ["REPLACE"] : []), wrapped];
      const reply = await this.#proxy.backend.callShard(shard, args);
      // Another worker or proxy may have been quicker.
      if (reply.isError && !/^ERR Library .* already exists/.test(reply.text)) {
        log.warn({ shard: shard.index, error: reply.text }, "could not load a function library");
      }
    }
    this.settled = true;
  }

  async #repairs(): Promise<Repair[]> {
    const { backend } = this.#proxy;
    const shards = backend.shards.filter((shard) => shard.primary.downSince === 0);
    const holdings = await Promise.all(
      shards.map(async (shard) => {
        const libraries = (await askShard(backend, shard, ["FUNCTION", "LIST", "WITHCODE"])).value() as Value[][];
        return new Map(libraries.map((library) => [field(library, "library_name"), field(library, "library_code")]));
      }),
    );
    const all = new Map(holdings.toReversed().flatMap((libraries) => [...libraries]));
    return shards.flatMap((shard, at) =>
      [...all].flatMap(([name, elsewhere]) => {
        const held = holdings[at].get(name);
        if (held !== undefined && isWrappedLibrary(held)) return [];
        return [{ shard, code: held ?? elsewhere, replaces: held !== undefined }];
      }),
    );
  }
}

export const librariesOf = perWorker((proxy) => new Libraries(proxy));
