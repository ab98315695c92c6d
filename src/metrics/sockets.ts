import { Count, type Counters, MAX_SHARDS, ShardCount, shardCell } from "./counters.ts";

/** The descriptors that clients cause, over all workers: their own, and the backend links that they lease. */
export function clientSockets(counters: Counters, shards: number): number {
  let sockets = counters.total(Count.connected_clients);
  for (let shard = 0; shard < Math.min(shards, MAX_SHARDS); shard++) {
    sockets += counters.total(shardCell(shard, ShardCount.pooled_links));
  }
  return sockets;
}
