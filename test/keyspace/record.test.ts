import { describe, expect, test } from "bun:test";
import { backends, FULL } from "../support/differential.ts";
import { flags, runCli, spawnProxy, startProxy } from "../support/proxy.ts";
import { direct, RECORD, recordOf, runAll, storedNames } from "../support/sample-keys.ts";
import { startCluster, startStandalone } from "../support/servers.ts";
import { until } from "../support/until.ts";

const ONE_DATABASE = ["--databases", 1];

/** The error of a proxy that must not start. */
async function refusal(backend, parameters) {
  await using proxy = await spawnProxy(backend, parameters);
  await until(() => !proxy.running);
  expect(await proxy.exited).toBe(1);
  return proxy.stderr.trim().split("\n").at(-1);
}

/** Starts a proxy just for these commands. */
async function through(backend, parameters, ...commands) {
  await using proxy = await startProxy(backend, parameters);
  using client = await proxy.connect();
  return (await runAll(client, commands)).at(-1);
}

async function answer(proxy, ...commands) {
  using client = await proxy.connect();
  return String((await client.pipeline(commands)).at(-1));
}

async function gainDatabases(server) {
  await server.call("SAVE");
  server.primary.args = ["--databases", 16];
  await server.primary.restart();
}

describe.concurrent("a start never hides data", () => {
  test("a pin cannot be added, removed or changed over its keys", async () => {
    await using cluster = await startCluster();
    await through(cluster, { pin: "bull:" }, "SET bull:a:1 v", "SET rq:1 v", "SELECT 3", "SET plain v");
    const record = await recordOf(cluster);

    expect(await refusal(cluster, { pin: ["bull:", "rq:"] })).toMatch(/"rq:1" in database 0.*slotless migrate/);
    expect(await refusal(cluster, {})).toMatch(/"bull:a:1".*recorded pins: "bull:".*slotless migrate/);
    expect(await refusal(cluster, { pin: "bull:a:" })).toMatch(/"bull:a:1".*slotless migrate/);
    expect(await refusal(cluster, { pin: "bull:", pin_database: 3 })).toMatch(/"plain" in database 3/);
    expect(await recordOf(cluster)).toEqual(record);
    // A pin that a shorter one covers changes nothing.
    expect(await through(cluster, { pin: ["bull:a:", "bull:"] }, "GET bull:a:1")).toBe("v");
  });

  test("a pin is matched as bytes, also against keys that were there before any proxy", async () => {
    await using cluster = await startCluster();
    await direct(cluster, "SET", "^[a-z]\\*\xc3\xa9", "v");
    expect(await refusal(cluster, { pin: ["^[a-z]\\*é", "-other"] })).toContain("would hide 1 key,");
    expect(await through(cluster, { pin: "*" }, "GET ^[a-z]\\*\xc3\xa9")).toBe("v");
  });

  test("a missing record is rebuilt from the keys", async () => {
    await using cluster = await startCluster();
    await through(cluster, { pin: "bull:" }, "SET bull:1 v", "SELECT 20", "SET k v");
    await direct(cluster, "DEL", RECORD);

    expect(await refusal(cluster, {})).toContain('"bull:1"');
    expect(await refusal(cluster, { pin: "bull:", databases: 16 })).toMatch(/database 20 holds keys.*21 or more/);
    expect(await through(cluster, { pin: "bull:" }, "SELECT 20", "GET k")).toBe("v");
    expect((await recordOf(cluster)).databasesInUse).toEqual([20]);
  });

  test("databases can be lowered only as far as the data", async () => {
    await using server = await startStandalone({ args: ONE_DATABASE });
    await through(server, {}, "SELECT 9", "SET k v");
    expect(await refusal(server, { databases: 9 })).toContain("database 9 holds keys");
    expect(await through(server, { databases: 10 }, "SELECT 9", "GET k")).toBe("v");
  });

  test("a standalone's own databases are used, with no key of the proxy's", async () => {
    await using server = await startStandalone();
    using connection = await server.connect({ db: 7 });
    await connection.call("SET", "old", "v");

    await using proxy = await startProxy(server, { pin: "bull:" });
    expect(await answer(proxy, "SET bull:1 v", "SELECT 7", "GET old")).toBe("v");
    expect(await answer(proxy, "SELECT 16")).toContain("out of range");
    expect(await storedNames(server)).toEqual(["bull:1"]);
    expect(proxy.log).toContain("pins are ignored");
    expect(await refusal(server, { databases: 7 })).toContain("database 7 holds keys");
  });

  test("a backend that gains databases keeps its prefixed ones, unless both kinds hold keys", async () => {
    await using server = await startStandalone({ args: ONE_DATABASE });
    await through(server, {}, "SELECT 5", "SET k v");
    await gainDatabases(server);
    expect(await through(server, {}, "SELECT 5", "GET k")).toBe("v");
    await server.call("DEL", RECORD);
    expect(await through(server, {}, "SELECT 5", "GET k")).toBe("v");

    using connection = await server.connect({ db: 2 });
    await connection.call("SET", "own", "v");
    expect(await refusal(server, {})).toMatch(/both in databases of its own \(2\).*\(5\).*slotless migrate/);
  });

  test("gained databases are taken up when no prefixed one is in use, and an older proxy stands back", async () => {
    await using server = await startStandalone({ args: ONE_DATABASE });
    await using older = await startProxy(server);
    await gainDatabases(server);
    await through(server, {}, "SELECT 5", "SET k v");

    await until(async () => (await answer(older, "SELECT 5", "SET other v")).includes("restart this proxy"));
    expect([await storedNames(server), await storedNames(server, 5)]).toEqual([[], ["k"]]);
  });

  test("a cluster's pinned keys are not lost on a standalone", async () => {
    await using server = await startStandalone();
    await server.call("SET", "__slotless:p0{ta3}bull:1", "v");
    expect(await refusal(server, {})).toMatch(/"bull:1".*slotless migrate/);
  });

  test("a record that cannot be understood is refused, with its fix", async () => {
    await using server = await startStandalone({ args: ONE_DATABASE });
    await server.call("SET", RECORD, '{"format":2}');
    expect(await refusal(server, {})).toContain("format version 2");
    await server.call("SET", RECORD, '{"format":1,');
    expect(await refusal(server, {})).toMatch(/damaged: delete it.*__slotless:x\{0\}record/);
    await server.call("DEL", RECORD);
    await server.call("SADD", RECORD, "x");
    expect(await refusal(server, {})).toContain("damaged");
  });

  test("a backend user who may not write the record is told so", async () => {
    await using server = await startStandalone({ args: ONE_DATABASE });
    await server.call("ACL", "SETUSER", "reader", "on", ">secret", "~*", "&*", "+@all", "-@write");
    expect(await refusal(`redis://reader:secret@${server.primary.address}`, {})).toContain("may not write the record");
  });

  test("the record is written at maxmemory", async () => {
    await using server = await startStandalone({ args: [...ONE_DATABASE, "--maxmemory", 1] });
    expect(await through(server, {}, "GET k")).toBeNull();
    expect((await recordOf(server)).format).toBe(1);
  });

  test.each(backends.filter(({ name, major }) => name.startsWith("Valkey") && major >= 9))(
    "the databases of a $name are used, and may go again",
    async ({ server }) => {
      await using cluster = await startCluster({ server, shards: 1, args: ["--cluster-databases", 8] });
      await through(cluster, { pin: "bull:" }, "SELECT 7", "MSET k v", "SET bull:1 v");
      expect(await storedNames(cluster, 7)).toEqual(["__slotless:p0{ta3}bull:1", "k"]);
      expect(await refusal(cluster, {})).toContain('"bull:1" in database 7');

      await through(cluster, { pin: "bull:" }, "SELECT 7", "DEL k", "DEL bull:1");
      await cluster.primaries[0].call("SAVE");
      cluster.primaries[0].args = [];
      await cluster.primaries[0].restart();
      expect(await through(cluster, { pin: "bull:" }, "SELECT 200", "SET k v")).toBe("OK");
    },
  );
});

describe.concurrent("running proxies", () => {
  test("note their databases beside each other, and write a lost record back", async () => {
    await using server = await startStandalone({ args: ONE_DATABASE });
    await using first = await startProxy(server);
    await using second = await startProxy(server);
    const databases = Array.from({ length: 20 }, (_, i) => i + 1);
    await Promise.all(databases.map((db) => answer(db % 2 ? first : second, `SELECT ${db}`, "SET k v")));
    const record = await recordOf(server);
    expect(record.databasesInUse).toEqual(databases);

    await server.call("DEL", RECORD);
    await until(async () => Bun.deepEquals(await recordOf(server), record));
    expect(await first.call("DBSIZE")).toBe(0);
    await first.call("FLUSHALL");
    await until(async () => Bun.deepEquals(await recordOf(server), record));
  });

  test("refuse only the keys whose pin another proxy changed", async () => {
    await using cluster = await startCluster();
    await using old = await startProxy(cluster);
    await using pinned = await startProxy(cluster, { pin: "bull:" });
    expect(await answer(pinned, "SET bull:1 v")).toBe("OK");

    await until(async () => (await answer(old, "GET bull:1")).includes("restart this proxy"));
    expect(await answer(old, "SET other v")).toBe("OK");
    // The stale proxy must not bring its own layout back.
    await pinned.kill();
    await direct(cluster, "DEL", RECORD);
    expect((await until(() => recordOf(cluster))).layout.pins).toEqual(["bull:"]);
  });

  test("refuse every key while the record is of an unknown version", async () => {
    await using server = await startStandalone({ args: ONE_DATABASE });
    await using proxy = await startProxy(server);
    await server.call("SET", RECORD, '{"format":2}');
    await until(async () => (await answer(proxy, "GET k")).includes("format version 2"));
    await server.call("DEL", RECORD);
    await until(async () => (await answer(proxy, "GET k")) === "null");
  });

  // On its own, since it has about a second to see the hold.
  test.serial("win against a starting proxy, when they wrote a key before they noticed its pin", async () => {
    await using cluster = await startCluster();
    await using old = await startProxy(cluster);
    await using starting = await spawnProxy(cluster, { pin: "bull:" });
    await until(async () => (await recordOf(cluster)).hold);
    await starting.freeze();
    await direct(cluster, "SET", "bull:1", "v");
    starting.signal("SIGCONT");

    expect(await starting.exited).toBe(1);
    expect(starting.stderr).toContain("slotless migrate");
    await until(async () => (await answer(old, "GET bull:1")) === "v");
  });

  test.if(FULL)("that noticed a new pin too late have its keys refused until they are migrated", async () => {
    await using cluster = await startCluster();
    await using old = await startProxy(cluster);
    await old.freeze();
    await using pinned = await startProxy(cluster, { pin: "bull:" });
    await direct(cluster, "SET", "bull:1", "v");
    old.signal("SIGCONT");

    await until(async () => (await answer(pinned, "GET bull:1")).includes("slotless migrate"));
    expect((await runCli(["migrate", ...flags({ backend: cluster.url, pin: "bull:" })])).status).toBe(0);
    await until(async () => (await answer(pinned, "GET bull:1")) === "v");
  });
});

describe.concurrent("while the record's shard is down", () => {
  const SETTINGS = { pin: "bull:", backend_timeout: 300 };
  const WAITING = "no running proxy vouches for these settings";

  /** The record lies on the last shard, and the key `b` on the first. */
  async function loseRecordShard(cluster, proxy) {
    expect((await cluster.primaryOf(RECORD)).port).toBe(cluster.primaries[2].port);
    expect(await answer(proxy, "SET b zero", "SELECT 5", "SET b five")).toBe("OK");
    await cluster.primaries[2].call("SAVE");
    await cluster.primaries[2].kill();
  }

  test.if(FULL)("a proxy starts beside one with the same mapping, and can take over from it", async () => {
    await using cluster = await startCluster();
    await using first = await startProxy(cluster, SETTINGS);
    await loseRecordShard(cluster, first);

    await using second = await startProxy(cluster, SETTINGS);
    await first.stop();
    await using third = await startProxy(cluster, SETTINGS);
    for (const proxy of [second, third]) {
      expect(await answer(proxy, "GET b")).toBe("zero");
      expect(await answer(proxy, "SELECT 5", "APPEND b !")).toMatch(/^\d$/);
      expect(await answer(proxy, "SELECT 6", "SET b six")).toContain("cannot record that database 6 is in use");
    }

    await cluster.primaries[2].restart();
    await until(async () => (await answer(third, "SELECT 6", "SET b six")) === "OK");
    expect(await answer(third, "SELECT 5", "GET b")).toBe("five!!");
    expect((await recordOf(cluster)).databasesInUse).toEqual([5, 6]);
  });

  test.if(FULL)("a proxy waits when its pins differ, or when the only other one is frozen", async () => {
    await using cluster = await startCluster();
    await using first = await startProxy(cluster, SETTINGS);
    await loseRecordShard(cluster, first);

    await using unpinned = await spawnProxy(cluster, { backend_timeout: 300 });
    await unpinned.logged(WAITING);

    first.signal("SIGSTOP");
    await until(async () => {
      const lists = await Promise.all(cluster.primaries.slice(0, 2).map((node) => node.call("CLIENT", "LIST")));
      return lists.every((list) => /name=__slotless:record:\S+ age=\d+ idle=[4-9] /.test(list));
    });
    await using late = await spawnProxy(cluster, SETTINGS);
    await late.logged(WAITING);
    first.signal("SIGCONT");
    await late.listening();
  });

  test("a proxy waits when a running one has seen a migration begin", async () => {
    await using cluster = await startCluster();
    await using first = await startProxy(cluster, SETTINGS);
    const hold = { until: "migrated", pins: ["rq:"], databases: [] };
    await direct(cluster, "SET", RECORD, JSON.stringify({ ...(await recordOf(cluster)), hold }));
    await until(async () => (await answer(first, "GET rq:1")).includes("slotless migrate"));
    await loseRecordShard(cluster, first);

    await using second = await spawnProxy(cluster, SETTINGS);
    await second.logged(WAITING);
  });
});
