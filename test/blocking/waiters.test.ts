import { afterAll, beforeAll, beforeEach, describe, expect, test } from "bun:test";
import { FULL } from "../support/differential.ts";
import { startProxy } from "../support/proxy.ts";
import { startRelay } from "../support/relay.ts";
import { startRelayed } from "../support/relayed.ts";
import { startCluster, startStandalone } from "../support/servers.ts";
import { until } from "../support/until.ts";
import { blockedIn, overShards, untilBlocked } from "../support/waiting.ts";

const range = (count) => Array.from({ length: count }, (_, index) => String(index));
const SHAPES = [
  ["in one slot", "a"],
  ["across slots", "b a"],
];

describe("with three workers", () => {
  let cluster;
  let proxy;
  const overNodes = async (count) => (await Promise.all(cluster.nodes.map(count))).reduce((sum, each) => sum + each);
  beforeAll(async () => {
    cluster = await startCluster();
    proxy = await startProxy(cluster, { workers: 3 });
  });
  beforeEach(async () => {
    await untilBlocked(proxy, 0);
    await proxy.call("FLUSHALL");
  });
  afterAll(async () => {
    await proxy.stop();
    await cluster.stop();
  });

  describe.each(SHAPES)("%s", (_, keys) => {
    test("waiters are served in the order in which they came, whoever writes", async () => {
      using clients = new DisposableStack();
      const waiters = [];
      for (const _ of range(24)) waiters.push(clients.use(await blockedIn(proxy, `BLPOP ${keys} 0`)));
      for (const value of range(12)) {
        await (await cluster.primaryOf("a")).call("RPUSH", "a", value);
        expect(await waiters[value].read()).toEqual(["a", value]);
      }
      await proxy.call("RPUSH", "a", ...range(13));
      for (const value of range(12)) expect(await waiters[12 + Number(value)].read()).toEqual(["a", value]);
      expect(await proxy.call("LRANGE", "a", 0, -1)).toEqual(["12"]);
    });

    test("a newcomer does not take what was pushed for a waiter", async () => {
      using newcomer = await proxy.connect();
      for (const value of range(3)) {
        using waiter = await blockedIn(proxy, `BLPOP ${keys} 0`);
        expect(await newcomer.pipeline([`RPUSH a ${value}`, `BLPOP ${keys} 0.001`])).toEqual([1, null]);
        expect(await waiter.read()).toEqual(["a", value]);
      }
    });

    test("CLIENT UNBLOCK reaches every worker, and the commands behind the wait then run", async () => {
      for (const round of range(8)) {
        using waiter = await proxy.connect();
        const id = await waiter.call("CLIENT", "ID");
        expect(await proxy.call("CLIENT", "UNBLOCK", id)).toBe(0);
        waiter.send(...`BRPOP ${keys} 0`.split(" "));
        waiter.send("PING");
        await untilBlocked(proxy, 1);
        expect(await proxy.call("CLIENT", "LIST", "ID", id)).toContain("flags=b ");
        expect(await proxy.call("CLIENT", "UNBLOCK", id, round % 2 ? "ERROR" : "TIMEOUT")).toBe(1);
        expect(await waiter.readRaw()).toBe(
          round % 2 ? "-UNBLOCKED client unblocked via CLIENT UNBLOCK\r\n" : "*-1\r\n",
        );
        expect(await waiter.read()).toBe("PONG");
      }
    });

    test("nothing is taken for clients that have left, and their links close", async () => {
      const waiters = await Promise.all(range(30).map(() => proxy.connect()));
      for (const waiter of waiters) waiter.send(...`BLPOP ${keys} 0`.split(" "));
      await untilBlocked(proxy, 30);
      for (const waiter of waiters) waiter.socket.destroy();
      await untilBlocked(proxy, 0);
      await proxy.call("RPUSH", "a", "kept");
      await until(async () => (await overShards(proxy, "pooled_links")) === 0);
      expect(await overShards(proxy, "leases")).toBe(0);
      expect(await proxy.call("LRANGE", "a", 0, -1)).toEqual(["kept"]);
    });

    test("every element arrives once while its slot moves", async () => {
      const received = [];
      const consumers = range(6).map(async () => {
        using consumer = await proxy.connect();
        for (;;) {
          const [, value] = await consumer.call(...`BLPOP ${keys} 0`.split(" "));
          if (value === "stop") return;
          received.push(value);
        }
      });
      let moving = true;
      const moves = (async () => {
        for (let round = 0; round < 3; round++) await cluster.moveSlotOf("a");
        moving = false;
      })();
      let sent = 0;
      while (moving) await proxy.call("RPUSH", "a", sent++);
      await proxy.call("RPUSH", "a", ...consumers.map(() => "stop"));
      await Promise.all([moves, ...consumers]);
      expect(received.sort((x, y) => x - y)).toEqual(range(sent));
    });

    test("a waiter hears of a key that is created on the target of an unfinished migration", async () => {
      using before = await blockedIn(proxy, `BLPOP ${keys} 0`);
      const move = await cluster.beginMoveOf("a");
      await proxy.call("RPUSH", "a", "first");
      expect(await before.read()).toEqual(["a", "first"]);
      using during = await blockedIn(proxy, `BLPOP ${keys} 0`);
      await proxy.call("RPUSH", "a", "second");
      expect(await during.read()).toEqual(["a", "second"]);
      await move.finish();
    });
  });

  test("a crowd of waiters across slots holds no link, costs nothing while idle, and wakes one at a time", async () => {
    const crowd = FULL ? 5000 : 400;
    const connections = () => overNodes(async (node) => Number((await node.info("clients")).connected_clients));
    const calls = (name) => overNodes((node) => node.calls(name));
    const before = await connections();
    using clients = new DisposableStack();
    const waiters = [];
    for (let at = 0; at < crowd; at += 100) waiters.push(...(await Promise.all(range(100).map(() => proxy.connect()))));
    for (const waiter of waiters) clients.use(waiter).send("BLPOP", "a", "b", "c", 0);
    await untilBlocked(proxy, crowd);
    // At most a shared link and a watch for each of three workers and three shards.
    expect((await connections()) - before).toBeLessThanOrEqual(18);

    const work = async () => (await calls("blpop")) + (await calls("pttl")) + (await calls("type"));
    const idle = await work();
    // The proxy's own periodic probes stand in for the passing of time.
    const probes = await calls("cluster|nodes");
    await until(async () => (await calls("cluster|nodes")) > probes);
    expect(await work()).toBe(idle);

    await proxy.call("RPUSH", "c", "one");
    await untilBlocked(proxy, crowd - 1);
    expect((await work()) - idle).toBeLessThan(25);
    await proxy.call("RPUSH", "b", ...range(crowd - 1));
    const values = await Promise.all(waiters.map(async (waiter) => (await waiter.read())[1]));
    expect(values.sort()).toEqual([...range(crowd - 1), "one"].sort());
  });

  test("consumers that come straight back share a burst, and each element arrives once", async () => {
    const consumers = range(50).map(async (index) => {
      using consumer = await proxy.connect();
      const values = [];
      for (;;) {
        const [, value] = await consumer.call("BRPOP", ...(index % 2 ? ["a", "b"] : ["b", "a"]), "c", 0);
        if (value === "stop") return values;
        values.push(value);
      }
    });
    await untilBlocked(proxy, 50);
    using producer = await proxy.connect();
    await producer.pipeline(range(600).map((value) => ["LPUSH", value % 2 ? "a" : "b", value]));
    await producer.call("LPUSH", "c", ...range(50).map(() => "stop"));
    expect((await Promise.all(consumers)).flat().sort((x, y) => x - y)).toEqual(range(600));
  });

  test("a waiter across slots outlives a flush and the loss of the watch, and keeps to its database", async () => {
    using waiter = await blockedIn(proxy, "BLPOP a b 0", { db: 7 });
    await proxy.call("FLUSHALL");
    await proxy.call("RPUSH", "a", "elsewhere");
    const node = await cluster.primaryOf("a");
    const watches = [...(await node.call("CLIENT", "LIST")).matchAll(/^id=(\d+) .* flags=t /gm)];
    expect(watches.length).toBeGreaterThan(0);
    for (const [, id] of watches) await node.call("CLIENT", "KILL", "ID", id);
    using writer = await proxy.connect({ db: 7 });
    await writer.call("RPUSH", "a", "here");
    expect(await waiter.read()).toEqual(["a", "here"]);
  });
});

describe("what was popped for a client that left meanwhile", () => {
  let server;
  let relay;
  let proxy;
  beforeAll(async () => {
    server = await startStandalone();
    relay = await startRelay(server);
    proxy = await startProxy(relay);
  });
  afterAll(async () => {
    for (const each of [proxy, relay, server]) await each.stop();
  });

  test.each([
    ["BLPOP", "RPUSH a 1 2 3", "BLPOP a 0", "LRANGE a 0 -1"],
    ["BRPOP", "RPUSH a 1 2 3", "BRPOP a 0", "LRANGE a 0 -1"],
    ["BLMPOP", "RPUSH a 1 2 3", "BLMPOP 0 1 a RIGHT COUNT 2", "LRANGE a 0 -1"],
    ["BZPOPMIN", "ZADD a 1 1 2 2 3 3", "BZPOPMIN a 0", "ZRANGE a 0 -1"],
    ["BZMPOP", "ZADD a 1 1 2 2 3 3", "BZMPOP 0 1 a MAX COUNT 2", "ZRANGE a 0 -1"],
  ])("by %s is put back where it was", async (_, fill, pop, list) => {
    await proxy.call("DEL", "a");
    await server.call("CONFIG", "RESETSTAT");
    const waiter = await blockedIn(proxy, pop);
    relay.hold();
    await server.call(...fill.split(" "));
    expect((await server.call(...list.split(" "))).length).toBeLessThan(3);
    waiter.socket.destroy();
    await until(async () => (await server.primary.calls("client|unblock")) > 0);
    relay.release();
    await until(async () => (await server.call(...list.split(" "))).join() === "1,2,3");
  });

  test("across slots is put back too", async () => {
    await using relayed = await startRelayed();
    const { cluster, relays, proxy } = relayed;
    const node = cluster.primaries[2];
    const waiter = await blockedIn(proxy, "BLPOP b a 0");
    relays[2].delay = 100;
    await node.call("RPUSH", "a", 1, 2);
    await until(async () => (await node.call("LLEN", "a")) === 1);
    waiter.socket.destroy();
    await until(async () => (await node.call("LRANGE", "a", 0, -1)).join() === "1,2");
  });
});

test("a watch on a woken move's destination aborts an EXEC that follows the push", async () => {
  await using cluster = await startCluster();
  await using proxy = await startProxy(cluster, { workers: 1 });
  using pusher = await proxy.connect();
  using watcher = await proxy.connect();
  for (const round of range(20)) {
    using mover = await blockedIn(proxy, "BRPOPLPUSH a b 0");
    await watcher.pipeline(["WATCH b", "MULTI", "GET c"]);
    await pusher.call("LPUSH", "a", round);
    expect(await watcher.call("EXEC")).toBeNull();
    expect(await mover.read()).toBe(round);
  }
});
