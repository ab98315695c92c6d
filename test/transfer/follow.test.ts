import { describe, expect, test } from "bun:test";
import { loadSettings } from "../../src/config/load.ts";
import { MIRROR_KEY } from "../../src/keyspace/reserved-keys.ts";
import { Follower } from "../../src/transfer/follower.ts";
import { openSides } from "../../src/transfer/side.ts";
import { FULL } from "../support/differential.ts";
import { runCli, spawnCli, startProxy } from "../support/proxy.ts";
import { readKeys, runAll, writeSamples } from "../support/sample-keys.ts";
import { startCluster, startStandalone } from "../support/servers.ts";
import { until } from "../support/until.ts";

const library = (name, result) =>
  `#!lua name=${name}\nredis.register_function('${name}', function() return ${result} end)`;

async function follow(source, target, parameters = {}) {
  const cleanup = new DisposableStack();
  const sides = await openSides(source.url, {}, loadSettings({ backend: [target.url], ...parameters }), cleanup);
  const gaps = [];
  const follower = new Follower(sides.source, sides.target, { mirrors: true, onGap: (reason) => gaps.push(reason) });
  await follower.start();
  return {
    gaps,
    drain: () => follower.drain(),
    [Symbol.asyncDispose]: () => follower.stop().then(() => cleanup.dispose()),
  };
}

async function contentsOf(server, databases) {
  const contents = [];
  for (const db of databases) {
    using client = await server.connect({ db });
    contents.push(await readKeys(client, await client.call("KEYS", "*")));
  }
  return contents;
}

async function expectSame(original, copy, databases = [0]) {
  expect(await contentsOf(copy, databases)).toEqual(await contentsOf(original, databases));
}

describe.concurrent("slotless import --follow", () => {
  test.if(FULL)("a drain brings every kind of change, also those that no invalidation tells", async () => {
    await using source = await startStandalone();
    await using cluster = await startCluster();
    await using proxy = await startProxy(cluster, { pin: "bull:" });
    using client = await source.connect();
    await writeSamples(client, "");
    await runAll(client, ["XADD plain 1-1 a b"]);
    await using follower = await follow(source, cluster, { pin: ["bull:"] });

    const steps = [
      ["SET text new", "DEL set", "PERSIST expiring", "PEXPIRE hash 900000", "RENAME list bull:list"],
      ["SELECT 3", "SET text three", "SELECT 0", "MOVE zset 7"],
      ["SELECT 7", "DEL zset", "SELECT 0"],
      ["XACK stream workers 3-1"],
      ["XCLAIM stream workers first 0 5-1"],
      ["XSETID plain 9-9"],
      ["XGROUP CREATE plain late 0"],
      ["XREADGROUP GROUP late reader STREAMS plain >"],
      ["XGROUP DESTROY plain late"],
      ["SWAPDB 0 3"],
      ["SWAPDB 3 7", "CONFIG RESETSTAT"],
      ["FLUSHDB"],
      ["CLIENT KILL TYPE normal", "SET unheard v"],
      ["FLUSHALL", "SET last v"],
    ];
    for (const [at, step] of steps.entries()) {
      await runAll(client, step);
      await follower.drain();
      await expectSame(source, proxy, [0, 3, 7]);
      expect(follower.gaps.length > 0).toBe(at >= 9);
    }
    await client.call("FUNCTION", "LOAD", library("one", 1));
    await follower.drain();
    expect(await proxy.call("FCALL", "one", 0)).toBe(1);
    await client.call("FUNCTION", "DELETE", "one");
    await follower.drain();
    expect(await proxy.call("FUNCTION", "LIST")).toEqual([]);
  });

  test.each([
    ["payloads", []],
    ["type", ["--rename-command", "RESTORE", ""]],
  ])("keeps up with busy keys, small and large, by %s", async (_, args) => {
    await using source = await startStandalone();
    await using target = await startStandalone({ args });
    using client = await source.connect();
    await client.call("DEBUG", "POPULATE", 3000);
    await client.call("EVAL", "for i = 1, 100000 do redis.call('RPUSH', 'jobs', 'job number ' .. i) end", 0);
    let turn = 0;
    let writing = true;
    const writer = (async () => {
      for (; writing; turn++) {
        await runAll(client, [`RPUSH jobs ${turn}`, "LPOP jobs", `DEL key:${turn % 3000}`, `INCR key:n${turn % 50}`]);
      }
    })();
    await using follower = await follow(source, target);
    const acknowledged = turn - 1;
    await follower.drain();
    expect(Number(await target.call("LINDEX", "jobs", -1))).toBeGreaterThanOrEqual(acknowledged);
    writing = false;
    await writer;
    await follower.drain();
    expect(await target.call("DEBUG", "DIGEST")).toBe(await source.call("DEBUG", "DIGEST"));
  });

  test.if(FULL)(
    "goes back from a cluster with pins, through a moved slot, with its libraries and scripts",
    async () => {
      await using cluster = await startCluster();
      await using target = await startStandalone();
      await using proxy = await startProxy(cluster, { pin: "bull:", pin_database: 2 });
      using client = await proxy.connect();
      await writeSamples(client, "bull:");
      await runAll(client, ["SET moving 1", "SELECT 2", "SET a two", "SELECT 5", "SET a five", "SELECT 0"]);
      await client.call("FUNCTION", "LOAD", library("one", 1));
      await target.call("MSET", "bull:text", "stale", "bull:extra", "v", "__slotless:x{0}own", "v");
      await using follower = await follow(cluster, target);

      const sha = await client.call("SCRIPT", "LOAD", "return 7");
      await runAll(client, ["MSET a 1 b 2 bull:c 3", "DEL bull:set", "XACK bull:stream workers 3-1"]);
      await cluster.moveSlotOf("moving");
      await client.call("INCR", "moving");
      await follower.drain();
      expect(await target.call("DEL", "__slotless:x{0}own")).toBe(1);
      await expectSame(proxy, target, [0, 2, 5]);
      expect(await target.call("EVALSHA", sha, 0)).toBe(7);
      expect((await target.call("FUNCTION", "LIST", "WITHCODE")).map((facts) => facts.at(-1))).toEqual([
        library("one", 1),
      ]);
    },
  );

  test("takes over a backend's keys only when told to, and runs until a signal", async () => {
    await using source = await startStandalone();
    await using target = await startStandalone();
    const command = ["import", source.url, "--backend", target.url, "--follow"];
    await source.call("MSET", "shared", "new", "other", "v");
    await target.call("MSET", "shared", "old", "extra", "v");
    expect((await runCli([...command, "--replace"])).stderr).toMatch(/only the backend has "extra".*--remove-extra/);
    expect((await runCli([...command, "--remove-extra"])).stderr).toMatch(/"shared".*is already in.*--replace/);
    expect(await target.call("MGET", "shared", "extra", "other")).toEqual(["old", "v", null]);

    await using running = spawnCli([...command, "--replace", "--remove-extra"]);
    await until(() => running.stdout.includes("Caught up"));
    await source.call("SET", "late", "v");
    await until(() => target.call("GET", "late"));
    expect(await target.call("DEL", MIRROR_KEY)).toBe(1);
    await expectSame(source, target);
    running.signal("SIGTERM");
    expect(await running.exited).toBe(0);
  });
});
