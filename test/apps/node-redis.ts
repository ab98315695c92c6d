// The keys b, c and a live on three different shards.
import { expect } from "bun:test";
import { createClient } from "redis";
import { until } from "../support/until.ts";

/** A connected client, for `using`. */
export async function openNodeRedis(url, options = {}) {
  const client = await createClient({ url, ...options }).connect();
  return Object.assign(client, { [Symbol.dispose]: () => client.destroy() });
}

const inProtocol = (RESP) => ({
  async [`decodes replies and scans by type in RESP${RESP}`]({ url }) {
    using client = await openNodeRedis(url, { RESP });
    await client.mSet({ a: "x", b: "y", c: "z" });
    await client.hSet("city", { name: "Oslo", zone: "CET" });
    await client.zAdd("laps", [{ value: "first", score: 61.25 }]);

    expect(await client.mGet(["c", "missing", "b", "a"])).toEqual(["z", null, "y", "x"]);
    expect({ ...(await client.hGetAll("city")) }).toEqual({ name: "Oslo", zone: "CET" });
    expect(await client.zRangeWithScores("laps", 0, 0)).toEqual([{ value: "first", score: 61.25 }]);
    const pages = await Array.fromAsync(client.scanIterator({ MATCH: "[a-c]*", TYPE: "string" }));
    expect(new Set(pages.flat())).toEqual(new Set(["a", "b", "c"]));
  },

  async [`runs a transaction over all shards in RESP${RESP}`]({ url }) {
    using client = await openNodeRedis(url, { RESP });
    const transaction = client.multi().zIncrBy("a", 0.25, "m").incr("b").set("c", "v").zScore("a", "m").incr("b");
    expect(await transaction.exec()).toEqual([0.25, 1, "OK", 0.25, 2]);
  },

  async [`hears messages in RESP${RESP}`]({ url }) {
    using sender = await openNodeRedis(url, { RESP });
    using listener = await openNodeRedis(url, { RESP });
    const heard = Promise.withResolvers();
    await listener.subscribe("weather", heard.resolve);
    await sender.publish("weather", "rain");

    expect(await heard.promise).toBe("rain");
    if (RESP === 3) expect(await listener.incr("a")).toBe(1);
  },
});

const CACHING = { RESP: 3, clientSideCache: { ttl: 0 } };

export const nodeRedis = {
  ...inProtocol(2),
  ...inProtocol(3),

  async "has its cache invalidated from every shard"({ url }) {
    using writer = await openNodeRedis(url);
    await writer.mSet({ a: "old", b: "old", c: "old" });
    using reader = await openNodeRedis(url, CACHING);
    const read = async () => (await Promise.all(["a", "b", "c"].map((key) => reader.get(key)))).join();
    expect([await read(), await read()]).toEqual(["old,old,old", "old,old,old"]);
    expect(reader.clientSideCache.stats().hitCount).toBe(3);

    await writer.mSet({ a: "new", b: "new", c: "new" });
    await until(async () => (await read()) === "new,new,new");
  },

  async "has its cache invalidated by an expiry"({ url }) {
    using writer = await openNodeRedis(url);
    await writer.set("ticket", "valid", { PX: 300 });
    using reader = await openNodeRedis(url, CACHING);
    await until(async () => (await reader.get("ticket")) === null);
  },
};
