import { expect } from "bun:test";
import { RedisClient } from "bun";

function open(url) {
  const client = new RedisClient(url);
  return Object.assign(client, { [Symbol.dispose]: () => client.close() });
}

export const bunClient = {
  async "gets automatically pipelined replies in order"({ url }) {
    using client = open(url);
    const pages = Array.from({ length: 64 }, (_, i) => `page:${i}`);
    const views = pages.map((_, i) => i);

    expect(await Promise.all(pages.map((page, i) => client.incrby(page, i)))).toEqual(views);
    expect(await Promise.all(pages.map((page) => client.get(page)))).toEqual(views.map(String));
    expect(await client.mget("missing", ...pages)).toEqual([null, ...views.map(String)]);
  },

  async "decodes maps and sets in the database of its URL"({ url }) {
    using client = open(`${url}/6`);
    using first = open(url);
    await client.hset("city", { name: "Oslo" });
    await client.sadd("tags", "north");

    expect({ ...(await client.hgetall("city")) }).toEqual({ name: "Oslo" });
    expect(await client.smembers("tags")).toEqual(["north"]);
    expect(await first.send("EXISTS", ["city", "tags"])).toBe(0);
  },

  async "hears messages"({ url }) {
    using sender = open(url);
    using listener = open(url);
    const heard = Promise.withResolvers();
    await listener.subscribe("tides", heard.resolve);

    expect(await sender.publish("tides", "high")).toBe(1);
    expect(await heard.promise).toBe("high");
    await listener.unsubscribe();
  },

  async "runs a transaction over two shards"({ url }) {
    using client = open(url);
    const replies = [];
    for (const [name, ...args] of [["MULTI"], ["INCR", "a"], ["APPEND", "b", "xy"], ["EXEC"]]) {
      replies.push(await client.send(name, args));
    }
    expect(replies).toEqual(["OK", "QUEUED", "QUEUED", [1, 2]]);
  },
};
