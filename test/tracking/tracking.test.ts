import { afterAll, beforeAll, beforeEach, describe, expect, test } from "bun:test";
import { once } from "node:events";
import net from "node:net";
import { createClient } from "redis";
import { backends, FULL, startPair } from "../support/differential.ts";
import { startProxy } from "../support/proxy.ts";
import { startCluster } from "../support/servers.ts";
import { until } from "../support/until.ts";
import { untilBlocked } from "../support/waiting.ts";

async function tracker(side, options = "", db = 0) {
  const connection = await side.connect({ protocol: 3, db });
  await connection.call("CLIENT", "TRACKING", "ON", ...options.split(" ").filter(Boolean));
  return connection;
}

const changed = (key) => ["invalidate", key === null ? null : [key]];

describe.each(backends)("$name", (backend) => {
  let pair;
  beforeAll(async () => {
    pair = await startPair(backend, { workers: 2, pin: ["pinned:"] });
  });
  beforeEach(() => pair.flush());
  afterAll(() => pair.stop());

  test("options, their errors and TRACKINGINFO are Redis's", () => {
    const tracking = (options) => [`CLIENT TRACKING ${options}`, "CLIENT TRACKINGINFO", "CLIENT GETREDIR"];
    return pair.compare([
      ...["CLIENT CACHING YES", "CLIENT TRACKING maybe"],
      ...[
        "ON PREFIX a",
        "ON BCAST OPTIN",
        "ON OPTIN OPTOUT",
        "ON REDIRECT x",
        "ON REDIRECT 999999",
        "ON FAST",
        "ON",
        "ON BCAST",
      ].flatMap(tracking),
      ...["CLIENT CACHING YES", ...tracking("ON OPTIN"), "CLIENT CACHING NO", "CLIENT CACHING x", "CLIENT CACHING YES"],
      ...["CLIENT TRACKINGINFO", "PING", "CLIENT TRACKINGINFO", "CLIENT CACHING YES", "GET a", "CLIENT TRACKINGINFO"],
      ...[
        "ON OPTOUT",
        "OFF",
        "ON BCAST PREFIX b PREFIX a",
        "ON BCAST PREFIX ab",
        "ON BCAST PREFIX c",
        "ON",
        "OFF",
      ].flatMap(tracking),
      ...["ON NOLOOP", "ON OPTIN NOLOOP", "ON OPTIN", "OFF", "ON BCAST NOLOOP", "OFF"].flatMap(tracking),
      ...["ON BCAST", "ON BCAST PREFIX a"].flatMap(tracking),
      ...["RESET", "CLIENT GETREDIR"],
    ]);
  });

  /** The keys that are reported once `reads` have run and every key is then written. */
  async function reported(side, options, db, reads) {
    const keys = ["a", "b", "c", "pinned:x", "{a}1"];
    using client = await tracker(side, options, db);
    using writer = await side.connect({ db });
    await client.pipeline(reads);
    for (const round of [1, 2]) for (const key of keys) await writer.call("SET", key, round);
    // Behind a reported key of each shard, nothing more can be on its way from there.
    for (const last of ["{a}end", "{b}end", "{c}end", "pinned:end"]) {
      await client.pipeline([options === "OPTIN" ? "CLIENT CACHING YES" : "PING", `GET ${last}`]);
      await writer.call("SET", last, 1);
      await until(() => client.pushes.some((message) => message[1]?.includes(last)));
    }
    return client.pushes.flatMap((message) => message[1]).sort();
  }

  describe.each([0, 5])("in database %d", (db) => {
    test.each([
      ["plain reads", "", ["GET a", "STRLEN pinned:x", "DEL b", "GET a"]],
      ["reads across slots", "", ["MGET a b", "EXISTS c a", "SUNION pinned:x {a}1"]],
      ["a transaction", "", ["MULTI", "GET a", "GET b", "EXEC", "MULTI", "GET c", "DISCARD"]],
      ["a script", "", [["EVAL", "return redis.call('GET', KEYS[1])", 1, "c"]]],
      ["a script that only writes", "", [["EVAL", "return redis.call('DEL', KEYS[1])", 2, "b", "c"]]],
      ["a script that reads another key", "", [["EVAL", "return redis.call('GET', '{a}1')", 1, "a"]]],
      ["OPTIN", "OPTIN", ["GET a", "CLIENT CACHING YES", "GET b", "GET c", "CLIENT CACHING YES", "PING", "GET {a}1"]],
      ["OPTIN with MULTI", "OPTIN", ["CLIENT CACHING YES", "MULTI", "PTTL a", "GET b", "EXEC", "GET c"]],
      ["OPTOUT", "OPTOUT", ["GET a", "CLIENT CACHING NO", "GET b", "GET c"]],
      ["BCAST", "BCAST PREFIX { PREFIX pinned: PREFIX b", []],
    ])("%s: the same keys are reported as by Redis", async (_, options, reads) => {
      const actual = await reported(pair.proxy, options, db, reads);
      const expected = await reported(pair.reference, options, db, reads);
      expect([...new Set(actual)]).toEqual([...new Set(expected)]);
      if (!options.startsWith("BCAST")) expect(actual).toEqual(expected);
    });
  });

  const onBoth = async (play) => expect(await play(pair.proxy)).toEqual(await play(pair.reference));

  test("BCAST has a message for each prefix, and a client's own flush has one", () =>
    onBoth(async (side) => {
      using client = await tracker(side, "BCAST PREFIX x PREFIX y", 3);
      await client.call("MSET", "x{a}", 1, "y{a}", 1);
      await until(() => client.pushes.flatMap((message) => message[1]).length === 2);
      await client.call("FLUSHDB");
      await until(() => client.pushes.some((message) => message[1] === null));
      return [client.pushes.slice(0, 2).sort(), client.pushes[2]];
    }));

  test("the table keeps to tracking-table-max-keys, and INFO counts it", () =>
    onBoth(async (side) => {
      using client = await tracker(side);
      using broadcast = await tracker(side, "BCAST PREFIX x PREFIX y");
      const totals = async () => (await broadcast.call("INFO", "stats")).match(/^tracking_total_.*/gm);
      await until(async () => (await totals())[0].endsWith(":0"));
      await client.call("MGET", "a", "b", "c", "d");
      const before = await totals();
      await client.call("CONFIG", "SET", "tracking-table-max-keys", 1);
      await until(() => client.pushes.length === 3);
      await client.call("CONFIG", "SET", "tracking-table-max-keys", 1_000_000);
      return [before, await totals()];
    }));

  test("expiry and a flush are reported", async () => {
    using client = await tracker(pair.proxy, "", 3);
    await client.pipeline(["SET a 1 PX 100", "GET a"]);
    expect(await client.readPush()).toEqual(changed("a"));
    await client.pipeline(["SET b 1", "GET b"]);
    await pair.proxy.call("FLUSHALL");
    expect(await client.readPush()).toEqual(changed(null));
  });
});

describe("on a cluster with replicas", () => {
  let cluster;
  let proxy;
  beforeAll(async () => {
    cluster = await startCluster({ replicas: 1 });
    proxy = await startProxy(cluster, {
      workers: 2,
      read_write_splitting: 1,
      query_cache_enabled: 1,
      query_cache_mode: 1,
    });
  });
  afterAll(async () => {
    await proxy.stop();
    await cluster.stop();
  });

  test("turning tracking on inside MULTI is refused", async () => {
    using client = await proxy.connect({ protocol: 3 });
    const replies = await client.rawPipeline(["MULTI", "CLIENT TRACKING ON", "EXEC", "CLIENT GETREDIR"]);
    expect(replies[2]).toContain("Send it before MULTI");
    expect(replies[3]).toBe(":-1\r\n");
  });

  test("tracking clients are counted and flagged, and BCAST's links close with the last of them", async () => {
    using client = await tracker(proxy, "BCAST");
    const feeds = async () => (await cluster.primaries[0].call("CLIENT", "LIST")).includes("flags=tB");
    expect(await client.call("CLIENT", "INFO")).toMatch(/flags=tB .*redir=0/);
    expect([await proxy.metric("tracking_clients"), await feeds()]).toEqual([1, true]);
    client.socket.destroy();
    await until(async () => (await proxy.metric("tracking_clients")) === 0 && !(await feeds()));
  });

  test.each(["", "BCAST"])("another database's key is not reported %s", async (options) => {
    using client = await tracker(proxy, options, 1);
    using writer = await proxy.connect({ db: 1 });
    await client.pipeline(["GET {a}1", "GET {a}2"]);
    await proxy.call("SET", "{a}1", 1);
    await writer.call("SET", "{a}2", 1);
    expect(await client.readPush()).toEqual(changed("{a}2"));
  });

  test("a pipeline of tracked reads and writes keeps its order, and is read from the primaries", async () => {
    using client = await tracker(proxy);
    const before = await proxy.metric("replica_reads_total");
    const keys = Array.from({ length: 90 }, (_, index) => `order:${index % 30}`);
    const replies = await client.pipeline(keys.flatMap((key) => [`GET ${key}`, `INCR ${key}`, `MGET ${key} none`]));
    const rounds = keys.map((_, index) => Math.floor(index / 30));
    expect(replies).toEqual(
      rounds.flatMap((round) => [round === 0 ? null : `${round}`, round + 1, [`${round + 1}`, null]]),
    );
    expect(await proxy.metric("replica_reads_total")).toBe(before);
  });

  test("a write that races the first read of a key is either seen or reported", async () => {
    using client = await tracker(proxy);
    const direct = await cluster.primaryOf("race");
    for (let round = 0; round < 100; round++) {
      client.pushes.length = 0;
      client.write("GET race\r\n");
      const written = direct.call("SET", "race", round);
      const value = await client.read();
      await written;
      if (value !== `${round}`) expect(await until(() => client.pushes[0])).toEqual(changed("race"));
      // Spend the watch, so that the next round has to arm it anew.
      await client.call("SET", "race", "between");
      await client.call("PING");
    }
  });

  test("so is one that races the reads of a key that another client has read before", async () => {
    // More clients than workers, so that some share one with the first.
    const clients = await Promise.all(Array.from({ length: 5 }, () => tracker(proxy)));
    const [first, ...others] = clients;
    const direct = await cluster.primaryOf("shared");
    for (let round = 0; round < 100; round++) {
      await first.call("GET", "shared");
      for (const client of clients) client.pushes.length = 0;
      for (const client of others) client.write("GET shared\r\n");
      const written = direct.call("SET", "shared", round);
      const values = await Promise.all(others.map((client) => client.read()));
      await written;
      for (const client of [first, ...others.filter((_, at) => values[at] !== `${round}`)])
        expect(await until(() => client.pushes[0])).toEqual(changed("shared"));
      for (const client of clients) await client.call("SET", "shared", "between");
    }
    for (const client of clients) client.close();
  });

  test("a message waits for the reply of the read that it invalidates", async () => {
    using client = await tracker(proxy);
    await client.pipeline(["GET b", "GET a"]);
    const gets = await (await cluster.primaryOf("b")).calls("get");
    let bytes = "";
    client.socket.on("data", (chunk) => (bytes += chunk));
    (await cluster.primaryOf("a")).freeze();
    const replies = client.pipeline(["GET a", "GET b"]);
    await until(async () => (await (await cluster.primaryOf("b")).calls("get")) > gets);
    await proxy.call("SET", "b", "new");
    await proxy.call("GET", "b");
    (await cluster.primaryOf("a")).thaw();
    await replies;
    await client.readPush();
    expect(bytes).toStartWith("_\r\n_\r\n>2");
  });

  test("a blocked client gets its messages, also one that came just as it began to wait", async () => {
    using client = await tracker(proxy);
    await client.pipeline(["GET {b}1", "GET {b}2"]);
    (await cluster.primaryOf("a")).freeze();
    client.send("BLPOP", "{a}list", 0);
    await proxy.call("SET", "{b}1", 1);
    await proxy.call("GET", "{b}1");
    (await cluster.primaryOf("a")).thaw();
    await untilBlocked(proxy, 1);
    expect(await client.readPush()).toEqual(changed("{b}1"));
    await proxy.call("SET", "{b}2", 1);
    expect(await client.readPush()).toEqual(changed("{b}2"));
  });

  test("REDIRECT reaches a RESP2 subscriber on any worker, and says when it has gone", async () => {
    for (let round = 0; round < 6; round++) {
      using target = await proxy.connect();
      const id = await target.call("CLIENT", "ID");
      await target.call("SUBSCRIBE", "__redis__:invalidate");
      using client = await tracker(proxy, `REDIRECT ${id}`);
      await client.pipeline(["GET a", "GET b"]);
      await proxy.call("SET", "a", round);
      expect(await target.read()).toEqual(["message", "__redis__:invalidate", ["a"]]);
      await proxy.call("CLIENT", "KILL", "ID", id);
      await proxy.call("SET", "b", round);
      expect(await client.readPush()).toEqual(["tracking-redir-broken", id]);
      expect((await client.call("CLIENT", "TRACKINGINFO")).flags).toContain("broken_redirect");
    }
  });

  test("a REDIRECT target is gone with its QUIT, even if it keeps its socket", async () => {
    const target = net.connect({ host: "127.0.0.1", port: proxy.port, allowHalfOpen: true });
    target.write("CLIENT ID\r\n");
    const id = Number(String(await once(target, "data")).slice(1));
    using client = await tracker(proxy, `REDIRECT ${id}`);
    await client.call("GET", "a");
    target.resume().write("QUIT\r\n");
    await once(target, "end");
    await proxy.call("SET", "a", 1);
    expect(await client.readPush()).toEqual(["tracking-redir-broken", id]);
    target.destroy();
  });

  test.if(FULL)("a full table reports its oldest keys as changed", async () => {
    using client = await tracker(proxy);
    const key = (index) => String(index).padEnd(1024 * 1024, "k");
    for (let index = 0; index < 33; index++) await client.call("EXISTS", key(index));
    expect((await client.readPush())[1][0] === key(0)).toBe(true);
  });

  test("node-redis's cache serves hits, and sees its own writes at once", async () => {
    const client = await createClient({ url: proxy.url, RESP: 3, database: 4, clientSideCache: {} }).connect();
    for (let round = 0; round < 50; round++) {
      await client.set("own", `${round}`);
      expect([await client.get("own"), await client.get("own")]).toEqual([`${round}`, `${round}`]);
    }
    expect(client.clientSideCache.stats().hitCount).toBe(50);
    client.destroy();
  });

  test.each(
    [
      ["a moved slot", "", () => cluster.moveSlotOf("moving")],
      ["a moved slot with BCAST", "BCAST", () => cluster.moveSlotOf("moving")],
      ["a failover", "", async () => cluster.failover(cluster.primaries.indexOf(await cluster.primaryOf("moving")))],
    ].slice(0, FULL ? 3 : 2),
  )("no change is missed after %s", async (_, options, disturb) => {
    await proxy.call("DEL", "moving");
    using client = await tracker(proxy, options);
    await client.call("GET", "moving");
    await disturb();
    for (const value of ["1", "2"]) {
      await (await cluster.primaryOf("moving")).call("SET", "moving", value);
      expect([changed(null), changed("moving")]).toContainEqual(await client.readPush());
      expect(await client.call("GET", "moving")).toBe(value);
    }
  });

  test.each(["", "BCAST"])("a lost link invalidates everything, and tracking goes on %s", async (options) => {
    using client = await tracker(proxy, options);
    const node = await cluster.primaryOf("c");
    await client.call("GET", "c");
    for (const [, id] of (await node.call("CLIENT", "LIST")).matchAll(/^id=(\d+) .* flags=tB? /gm))
      await node.call("CLIENT", "KILL", "ID", id);
    expect(await client.readPush()).toEqual(changed(null));
    await client.call("GET", "c");
    await node.call("SET", "c", 1);
    await until(() => client.pushes.some((message) => message[1]?.[0] === "c"));
  });
});
