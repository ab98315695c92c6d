// Watched transactions across slots that reach a worker in the same turn, and so can share a commit.
import { describe, expect, test } from "bun:test";
import fc from "fast-check";
import { atOnce, orders, sendAtOnce } from "../support/at-once.ts";
import { FULL, startPair } from "../support/differential.ts";
import { startProxy } from "../support/proxy.ts";
import { startCluster } from "../support/servers.ts";

const KEYS = ["a", "b", "c", "d", "e", "f", "g", "h"];
const CLIENTS = [0, 1, 2];

// SETNX changes nothing here, so it must abort nobody.
const write = fc.tuple(fc.constantFrom("APPEND", "SET", "SETNX"), fc.constantFrom(...KEYS));
const transaction = fc.record({
  watched: fc.shuffledSubarray(KEYS, { minLength: 1, maxLength: 2 }),
  writes: fc.array(write, { minLength: 2, maxLength: 2 }),
});

test("they end as they would in some order on a standalone", async () => {
  const pair = await startPair();
  await using _stop = { [Symbol.asyncDispose]: () => pair.stop() };
  const [clients, oracles] = await Promise.all(
    [pair.proxy, pair.reference].map((side) => Promise.all(CLIENTS.map(() => side.connect()))),
  );
  const outcomes = { ran: 0, aborted: 0 };
  const three = fc.array(transaction, { minLength: CLIENTS.length, maxLength: CLIENTS.length });
  const property = fc.asyncProperty(three, async (transactions) => {
    const blocks = transactions.map(({ writes }, at) => ["MULTI", ...writes.map((words) => [...words, at]), "EXEC"]);
    const play = async (connections, execute) => {
      await connections[0].pipeline(KEYS.map((key) => ["SET", key, "x"]));
      await Promise.all(transactions.map(({ watched }, at) => connections[at].call("WATCH", ...watched)));
      return [await execute(), await connections[0].call("MGET", ...KEYS)];
    };
    const allowed = [];
    for (const order of orders(CLIENTS)) {
      const inOrder = async () => {
        const replies = [];
        for (const at of order) replies[at] = (await oracles[at].rawPipeline(blocks[at])).at(-1);
        return replies;
      };
      allowed.push(await play(oracles, inOrder));
    }
    const actual = await play(clients, () => atOnce(pair.proxy, clients, blocks));
    expect(allowed).toContainEqual(actual);
    for (const reply of actual[0]) outcomes[reply === "*-1\r\n" ? "aborted" : "ran"]++;
  });
  await fc.assert(property, { seed: Number(process.env.SEED ?? 1), numRuns: FULL ? 600 : 60 });

  expect(outcomes.aborted).toBeGreaterThan(0);
  expect(await pair.proxy.metric("commits_total")).toBeLessThan(0.8 * outcomes.ran);
});

describe("a shard in trouble concerns only the transaction that needs it", () => {
  const HEALTHY = ["MULTI", "INCR {b}2", "INCR c", "EXEC"];
  const BOTH_RAN = "*2\r\n:1\r\n:1\r\n";

  /** Gives the last replies of one that writes `written` under a watch of `a`, and of one on the other shards. */
  async function withTrouble(written, begin) {
    await using cluster = await startCluster();
    await using proxy = await startProxy(cluster, { backend_timeout: 60_000 });
    using troubled = await proxy.connect();
    using other = await proxy.connect();
    await Promise.all([troubled.call("WATCH", "a", "{b}1"), other.call("WATCH", "{b}2", "c")]);
    const end = await begin(await cluster.primaryOf("a"));
    const replies = await sendAtOnce(
      proxy,
      [troubled, other],
      [["MULTI", `INCR ${written}`, "INCR {b}1", "EXEC"], HEALTHY],
    );
    await replies[1];
    await end?.();
    return await Promise.all(replies);
  }

  const freeze = async (node) => {
    await node.freeze();
    return () => node.thaw();
  };

  test("a full one", async () => {
    const replies = await withTrouble("a", async (node) => void (await node.call("CONFIG", "SET", "maxmemory", 1)));
    expect(replies).toEqual([expect.stringMatching(/^-EXECABORT .*OOM/), BOTH_RAN]);
  });

  test("a frozen one that is written", async () => {
    expect(await withTrouble("a", freeze)).toEqual([BOTH_RAN, BOTH_RAN]);
  });

  test("a frozen one that is only watched", async () => {
    const [troubled, other] = await withTrouble("{c}1", freeze);
    expect([BOTH_RAN, "*-1\r\n"]).toContain(troubled);
    expect(other).toBe(BOTH_RAN);
  });
});
