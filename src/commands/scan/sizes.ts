import type { Shard } from "../../backend/shard.ts";
import { JOURNAL_SLOTS, journalKey, SCRIPTS_KEY } from "../../keyspace/reserved-keys.ts";
import { MARKER, RECORD_KEY } from "../../keyspace/stored-names.ts";
import type { Argument } from "../../resp/frame.ts";
import { orThrow } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import { shardsWithData } from "../every-shard.ts";
import { readJournals } from "../moves/journal.ts";
import { OwnScript } from "../own-script.ts";
import type { ProxyContext } from "../proxy-context.ts";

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
      shardsWithData(backend).map(async (shard) => {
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
