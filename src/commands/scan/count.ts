// DBSIZE, KEYS and RANDOMKEY, where the backend's own would show more than one database, or only one shard.
import { REPEATABLE } from "../../backend/call.ts";
import { RECORD_KEY, RECORD_SLOT } from "../../keyspace/stored-names.ts";
import { array, integer, orThrow } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import type { Invocation } from "../invocation.ts";
import type { ProxyContext } from "../proxy-context.ts";
import { askEveryShard } from "../server/every-shard.ts";
import { requireWholeDatabase, selectKeys } from "./selection.ts";
import { walk } from "./walk.ts";

export async function countReserved({ backend }: ProxyContext, backendDatabase: number): Promise<number> {
  if (backendDatabase !== 0) return 0;
  return orThrow(await backend.call(RECORD_SLOT, ["EXISTS", RECORD_KEY], { flags: REPEATABLE })).integer;
}

export async function dbsize(invocation: Invocation): Promise<Reply> {
  const { proxy, names } = invocation;
  requireWholeDatabase(invocation);
  if (proxy.mapping.layout.native || (invocation.database === 0 && proxy.record.state.databasesInUse.length === 0)) {
    const sizes = await askEveryShard(proxy.backend, ["DBSIZE"], { database: names.backendDatabase });
    return integer(
      sizes.reduce((sum, size) => sum + size.integer, 0) - (await countReserved(proxy, names.backendDatabase)),
    );
  }
  let count = 0;
  await walk(proxy.backend, selectKeys(invocation), {
    visit: (found) => (count += found.length),
    restart: () => (count = 0),
  });
  return integer(count);
}

export async function keys(invocation: Invocation): Promise<Reply> {
  const found = new Set<string>();
  await walk(invocation.proxy.backend, selectKeys(invocation, invocation.args[1]), {
    visit: (names) => names.map((name) => found.add(name)),
  });
  return array([...found]);
}
