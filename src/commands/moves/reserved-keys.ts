// What whole-database commands must know of the keys that moves keep.
import { REPEATABLE } from "../../backend/call.ts";
import type { Shard } from "../../backend/shard.ts";
import { JOURNAL_SLOTS, journalKey } from "../../keyspace/escrow-names.ts";
import { SCRIPTS_KEY } from "../../keyspace/scripts-key.ts";
import { MARKER, RECORD_KEY } from "../../keyspace/stored-names.ts";
import type { Argument } from "../../resp/frame.ts";
import { orThrow } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import { OwnScript } from "../algebra/own-script.ts";
import type { ProxyContext } from "../proxy-context.ts";
import { readJournals } from "./journal.ts";

/** Up to this many keys, matching them all costs less than a millisecond, and also finds moves that have just begun. */
const SMALL_SHARD = 5000;

// ARGV: a pattern or '', then the reserved keys that may be here. pcall, since a key's slot may just have left.
const COUNT = new OwnScript(
  "no-writes,allow-cross-slot-keys",
  `local size, moving = redis.call('DBSIZE'), 0
if ARGV[1] ~= '' and size <= ${SMALL_SHARD} then return {size - #redis.call('KEYS', ARGV[1]), 1} end
for i = 2, #ARGV do
  if redis.pcall('EXISTS', ARGV[i]) == 1 then
    size = size - 1
    if ARGV[i]:find('}moves$') then moving = 1 end
  end
end
return {size, moving}`,
);

const CANCEL = new OwnScript("allow-oom", "return redis.call('SET', KEYS[1], 'delivered', 'NX')");

/**
 * Each shard's DBSIZE in one of the backend's databases, without the proxy's own keys. It costs one call
 * for each shard unless moves are in progress. `send` picks the node. Rejects with an ErrorReply.
 */
export async function sizesWithoutReserved(
  proxy: ProxyContext,
  database: number,
  send = (shard: Shard, args: Argument[]): Promise<Reply> => proxy.backend.callShard(shard, args, { database }),
): Promise<number[]> {
  const { backend, mapping } = proxy;
  const count = (pattern: string, names: string[]): Promise<number[][]> => {
    const byShard = Map.groupBy(names, (name) => backend.ownerOf(mapping.slotOfStored(name))?.shard);
    return Promise.all(
      backend.shards.map(async (shard) => {
        const reply = await send(shard, COUNT.whole([], [pattern, ...(byShard.get(shard) ?? [])]));
        return orThrow(reply).value() as number[];
      }),
    );
  };
  const fixed = [RECORD_KEY, SCRIPTS_KEY, ...JOURNAL_SLOTS.map(journalKey)];
  let counts = await count("", fixed);
  if (counts.some(([, moving]) => moving === 1)) {
    const ofMoves = (await readJournals(proxy)).flatMap(({ escrow, receipt }) => [escrow, receipt]);
    counts = await count(`${MARKER}x*`, fixed.concat(ofMoves));
  }
  return counts.map(([size]) => size);
}

/** Call before flushing a database, or a value in escrow would appear in it afterwards. Rejects with an ErrorReply. */
export async function cancelMovesInto(proxy: ProxyContext, database: number): Promise<void> {
  if (!proxy.mapping.layout.cluster) return;
  const moves = (await readJournals(proxy)).filter(({ order }) => order.destination.database === database);
  await Promise.all(
    moves.map(async ({ source, destination, escrow, receipt }) => {
      // The receipt stops a delivery that is already on its way.
      const atDestination = { database: destination.backendDatabase, flags: REPEATABLE };
      orThrow(await CANCEL.run(proxy, destination.slot, [receipt], [], atDestination));
      const atSource = { database: source.backendDatabase, flags: REPEATABLE };
      orThrow(await proxy.backend.call(source.slot, ["UNLINK", escrow], atSource));
    }),
  );
}
