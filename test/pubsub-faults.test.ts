import { afterAll, afterEach, beforeAll, describe, expect, test } from "bun:test";
import { decode } from "./support/connection.ts";
import { FULL } from "./support/differential.ts";
import { startProxy } from "./support/proxy.ts";
import { startRelayed } from "./support/relayed.ts";
import { startCluster, startSentinels } from "./support/servers.ts";
import { subscriber } from "./support/subscribers.ts";
import { until } from "./support/until.ts";
import { overShards } from "./support/waiting.ts";

/** Publishes 0, 1, 2 ... until `change` has resolved, and gives how many. */
async function publishDuring(proxy, command, change) {
  using client = await proxy.connect();
  let done = false;
  let sent = 0;
  const changing = change().finally(() => {
    done = true;
  });
  while (!done) await client.call(...command, sent++);
  await changing;
  return sent;
}

function numbers(client, kind) {
  return client.messages.filter((message) => message[0] === kind).map((message) => Number(message.at(-1)));
}

function upTo(count) {
  return Array.from({ length: count }, (_, i) => i);
}

async function subscribersOn(node, channel) {
  return (await node.call("PUBSUB", "NUMSUB", channel))[1];
}

describe("on a cluster that stays up", () => {
  let cluster;
  let proxy;
  let other;
  beforeAll(async () => {
    cluster = await startCluster({ replicas: 1, args: ["--notify-keyspace-events", "KA"] });
    [proxy, other] = await Promise.all([
      startProxy(cluster, { workers: 2, max_subscriber_output: "1mb" }),
      startProxy(cluster),
    ]);
  });
  afterAll(async () => {
    await Promise.all([proxy.stop(), other.stop()]);
    await cluster.stop();
  });
  afterEach(() => until(async () => (await overShards(proxy, "leases")) + (await overShards(other, "leases")) === 0));

  test("two proxies count each other's subscribers, and INFO counts its own by shard", async () => {
    const commands = ["SUBSCRIBE a b", "PSUBSCRIBE a*"];
    using clients = new DisposableStack();
    for (const side of [other, ...Array(8).fill(proxy)]) clients.use(await subscriber(side, commands));
    for (const side of [proxy, other]) {
      expect(await side.call("PUBLISH", "a", "x")).toBe(18);
      expect(await side.call("PUBSUB", "NUMSUB", "a", "b", "c")).toEqual(["a", 9, "b", 9, "c", 0]);
      expect(await side.call("PUBSUB", "NUMPAT")).toBe(1);
    }
    const measures = async () => {
      const info = await proxy.call("INFO", "proxy");
      return [0, 1, 2].map((i) => new RegExp(`^shard${i}:.*?(pubsub_.*)`, "m").exec(info)[1].match(/\d+/g).join());
    };
    await until(async () => Bun.deepEquals(await measures(), ["1,1,8,0", "0,1,0,0", "1,1,8,32"]));
    expect(await proxy.metric("pubsub_clients")).toBe(8);
    clients.dispose();
    await until(async () => Bun.deepEquals(await measures(), ["0,0,0,0", "0,0,0,0", "0,0,0,32"]));
    expect(await proxy.metric("pubsub_clients")).toBe(0);
  });

  test("under a flood, no message is taken for a reply or comes outside its subscription", async () => {
    await proxy.call("SET", "key", "value");
    using client = await subscriber(proxy, []);
    await publishDuring(other, ["PUBLISH", "a"], () =>
      client.send(...upTo(200).flatMap(() => ["SUBSCRIBE a", "UNSUBSCRIBE a", "GET key"])),
    );
    const words = client.frames.slice(1, -1).map((frame) => [decode(frame)].flat()[0]);
    expect(words).toContain("message");
    expect(`${words.join(" ")} `.replace(/subscribe (message )*unsubscribe value /g, ".")).toBe(".".repeat(200));
  });

  test("a subscriber that stops reading is closed, and no other", async () => {
    using stalled = await subscriber(proxy, ["SUBSCRIBE a"]);
    using healthy = await subscriber(proxy, ["SUBSCRIBE b"]);
    stalled.connection.socket.pause();
    const payload = "x".repeat(256 * 1024);
    await until(async () => (await proxy.call("PUBLISH", "a", payload)) === 0);
    expect(await proxy.metric("evicted_clients_total")).toBe(1);
    await proxy.call("PUBLISH", "b", "still here");
    expect(await healthy.received(1)).toEqual([["message", "b", "still here"]]);
  });

  test("a subscription comes back after its link is cut", async () => {
    using client = await subscriber(proxy, ["SUBSCRIBE c"]);
    using direct = await (await cluster.primaryOf("c")).connect();
    expect(await direct.call("CLIENT", "KILL", "TYPE", "pubsub")).toBe(1);
    await until(async () => (await proxy.call("PUBLISH", "c", "x")) === 1);
    expect(await client.received(1)).toEqual([["message", "c", "x"]]);
  });

  test("while a channel's slot moves, every message arrives once and in order", async () => {
    using client = await subscriber(proxy, ["SUBSCRIBE news", "PSUBSCRIBE n*"]);
    const source = await cluster.primaryOf("news");
    const sent = await publishDuring(other, ["PUBLISH", "news"], async () => {
      await cluster.moveSlotOf("news");
      await until(async () => (await subscribersOn(source, "news")) === 0);
      await until(async () => (await other.call("PUBSUB", "NUMSUB", "news"))[1] === 1);
    });
    expect(await proxy.call("PUBLISH", "news", sent)).toBe(2);
    await client.received(2 * sent + 2);
    expect(numbers(client, "message")).toEqual(upTo(sent + 1));
    expect(numbers(client, "pmessage")).toEqual(upTo(sent + 1));
  });

  test("a sharded channel follows its slot, and its subscriber is not told to leave", async () => {
    using client = await subscriber(proxy, ["SSUBSCRIBE orders"], { protocol: 3 });
    await cluster.moveSlotOf("orders");
    await until(async () => (await other.call("SPUBLISH", "orders", "x")) === 1);
    await client.received(1);
    expect(client.connection.pushes).toEqual([
      ["ssubscribe", "orders", 1],
      ["smessage", "orders", "x"],
    ]);
  });

  test("through a planned failover every message arrives once, and then notifications do", async () => {
    using client = await subscriber(proxy, ["SUBSCRIBE b", "PSUBSCRIBE b*", "SSUBSCRIBE b"]);
    using watcher = await subscriber(proxy, ["SUBSCRIBE __keyspace@2__:b"]);
    const old = await cluster.primaryOf("b");
    const sent = await publishDuring(proxy, ["PUBLISH", "b"], async () => {
      await cluster.shards[0].replicas[0].call("CLUSTER", "FAILOVER");
      await cluster.promoted(0);
      await until(async () => (await old.call("PUBSUB", "CHANNELS")).length === 0);
    });
    // Not sooner: settling can cut the links between nodes, and with them the messages on their way.
    await cluster.settle();
    expect(await proxy.call("PUBLISH", "b", sent)).toBe(2);
    expect(await proxy.call("SPUBLISH", "b", 0)).toBe(1);
    using writer = await proxy.connect({ db: 2 });
    await writer.pipeline(["SET b 1", "DEL b"]);
    await client.received(2 * sent + 3);
    expect(numbers(client, "message")).toEqual(upTo(sent + 1));
    expect(numbers(client, "pmessage")).toEqual(upTo(sent + 1));
    expect((await watcher.received(2)).map((message) => message[2])).toEqual(["set", "del"]);
  });

  test("a pattern reaches a new shard", async () => {
    using client = await subscriber(proxy, ["PSUBSCRIBE __keyspace@1__:*"]);
    const shard = await cluster.addShard();
    const { primary } = cluster.shards[shard];
    await cluster.moveSlotOf("fresh", shard);
    await until(async () => (await primary.call("PUBSUB", "NUMPAT")) > 0);
    using writer = await proxy.connect({ db: 1 });
    await writer.call("SET", "fresh", 1);
    expect(await client.received(1)).toEqual([["pmessage", "__keyspace@1__:*", "__keyspace@1__:fresh", "set"]]);
  });
});

test("a dead shard fails only its own channels, and gets the patterns when it is back", async () => {
  await using cluster = await startCluster();
  await using proxy = await startProxy(cluster, { backend_timeout: 500 });
  using before = await subscriber(proxy, ["SUBSCRIBE a"]);
  const dead = await cluster.primaryOf("a");
  await dead.kill();
  using client = await subscriber(proxy, ["SUBSCRIBE b", "PSUBSCRIBE [ac]"]);
  expect((await client.send("SUBSCRIBE c a"))[0]).toMatch(/^-ERR .*shard 2.*not run/);
  const healthy = Array.from({ length: 1200 }, (_, i) => `{b}${i}`);
  expect(await client.send(["SUBSCRIBE", ...healthy, "a"])).toEqual([
    expect.stringMatching(/^-ERR /),
    expect.anything(),
  ]);
  expect(await proxy.call("PUBLISH", healthy[0], 0)).toBe(0);
  expect(await proxy.call("PUBLISH", "b", 1)).toBe(1);
  expect(await proxy.call("PUBLISH", "c", 2)).toBe(1);
  await client.received(2);

  await dead.restart();
  await until(async () => (await proxy.call("PUBSUB", "NUMSUB", "a").catch(() => []))[1] === 1);
  await until(async () => (await dead.call("PUBSUB", "NUMPAT")) === 1);
  expect(await proxy.call("PUBLISH", "a", 3)).toBe(2);
  expect((await client.received(3)).map((message) => message.at(-1))).toEqual(["1", "2", "3"]);
  expect(await before.received(1)).toEqual([["message", "a", "3"]]);
});

test.if(FULL)("a subscription follows a Sentinel failover after a crash", async () => {
  await using group = await startSentinels();
  await using proxy = await startProxy(group);
  using client = await subscriber(proxy, ["SUBSCRIBE a", "PSUBSCRIBE a*"]);
  await group.failover({ kill: true });
  await until(async () => (await proxy.call("PUBSUB", "NUMPAT").catch(() => 0)) === 1);
  expect(await proxy.call("PUBLISH", "a", "x")).toBe(2);
  expect((await client.received(2)).map((message) => message[0])).toEqual(["message", "pmessage"]);
});

test("PUBLISH waits for its client's writes, and at the cap on links SUBSCRIBE is refused whole", async () => {
  await using relayed = await startRelayed({}, { max_backend_connections: 1 });
  const { relays, proxy } = relayed;
  using client = await subscriber(proxy, ["SUBSCRIBE a"]);
  using writer = await proxy.connect();
  await writer.call("SET", "b", 0);
  relays[0].hold();
  const replies = writer.pipeline(["SET b 1", "PUBLISH a written"]);
  await until(() => relays[0].held);
  await proxy.call("PUBLISH", "a", "meanwhile");
  relays[0].release();
  expect(await replies).toEqual(["OK", 1]);
  expect((await client.received(2)).map((message) => message[2])).toEqual(["meanwhile", "written"]);

  await expect(writer.call("SUBSCRIBE", "c", "a")).rejects.toThrow("max_backend_connections");
  await expect(writer.call("PSUBSCRIBE", "*")).rejects.toThrow("max_backend_connections");
  expect(await writer.call("PUBLISH", "c", "x")).toBe(0);
});
