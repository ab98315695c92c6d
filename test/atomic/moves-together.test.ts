// Moves of one element that reach a worker in the same turn, and so share a commit.
import { afterAll, beforeAll, expect, test } from "bun:test";
import fc from "fast-check";
import { atOnce, orders } from "../support/at-once.ts";
import { FULL, startPair } from "../support/differential.ts";
import { blockedIn } from "../support/waiting.ts";

let pair, clients, oracle;
beforeAll(async () => {
  pair = await startPair();
  clients = await Promise.all(Array.from({ length: 4 }, () => pair.proxy.connect()));
  oracle = await pair.reference.connect();
});
afterAll(async () => {
  for (const connection of [...clients, oracle]) connection.close();
  await pair.stop();
});

const together = (commands) =>
  atOnce(
    pair.proxy,
    clients,
    commands.map((command) => [command]),
  );

// `a`, `b` and `c` are on three shards.
const KEYS = ["a", "b", "c"];
const pairOfKeys = fc.shuffledSubarray([...KEYS, "a", "b", "text"], { minLength: 2, maxLength: 2 });
const end = fc.constantFrom("LEFT", "RIGHT");
const KINDS = {
  lists: {
    add: "RPUSH",
    item: (key, at) => `${key}${at}`,
    move: fc.tuple(pairOfKeys, end, end).map(([keys, ...ends]) => ["LMOVE", ...keys, ...ends]),
    read: (key) => `LRANGE ${key} 0 -1`,
  },
  sets: {
    add: "SADD",
    item: (_, at) => at,
    move: fc.tuple(pairOfKeys, fc.constantFrom(0, 1)).map(([keys, member]) => ["SMOVE", ...keys, member]),
    read: (key) => `SMEMBERS ${key}`,
  },
};

test.each(Object.keys(KINDS))("moves between %s end as they would in some order on a standalone", async (kind) => {
  const { add, item, move, read } = KINDS[kind];
  const reads = KEYS.map(read);
  const before = await pair.proxy.metric("commits_total");
  let made = 0;
  const sizes = fc.array(fc.nat(3), { minLength: 3, maxLength: 3 });
  const property = fc.asyncProperty(sizes, fc.array(move, { minLength: 4, maxLength: 4 }), async (sizes, moves) => {
    const fills = KEYS.flatMap((key, at) => Array.from({ length: sizes[at] }, (_, n) => [add, key, item(key, n)]));
    const setup = [...KEYS.map((key) => ["DEL", key]), "SET text v", ...fills];
    const allowed = await Promise.all(
      orders([...moves.keys()]).map(async (order) => {
        const all = await oracle.rawPipeline([...setup, ...order.map((at) => moves[at]), ...reads]);
        return [...moves.map((_, at) => all[setup.length + order.indexOf(at)]), ...all.slice(-reads.length)];
      }),
    );
    await clients[0].pipeline(setup);
    const replies = await together(moves);
    expect(allowed).toContainEqual([...replies, ...(await clients[0].rawPipeline(reads))]);
    made += replies.filter((reply, at) => moves[at][1] !== moves[at][2] && /^(\$2|:1)/.test(reply)).length;
  });
  await fc.assert(property, { seed: Number(process.env.SEED ?? 1), numRuns: FULL ? 1000 : 40 });
  expect((await pair.proxy.metric("commits_total")) - before).toBeLessThan(made);
});

test("a client that is blocked on the destination gets the first element to arrive", async () => {
  await clients[0].pipeline(["DEL a", "DEL b", "RPUSH a 1 2 3"]);
  using waiter = await blockedIn(pair.proxy, "BLPOP b 0");
  await together(["LMOVE a b LEFT LEFT", "LMOVE a b LEFT LEFT", "LMOVE a b LEFT LEFT"]);
  expect(await waiter.read()).toEqual(["b", "1"]);
  expect(await clients[0].call("LRANGE", "b", 0, -1)).toEqual(["3", "2"]);
});
