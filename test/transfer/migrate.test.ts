import { describe, expect, test } from "bun:test";
import { journalKey } from "../../src/keyspace/reserved-keys.ts";
import { FULL } from "../support/differential.ts";
import { flags, runCli, spawnCli, startProxy } from "../support/proxy.ts";
import { startRelayed } from "../support/relayed.ts";
import { direct, RECORD, readKeys, recordOf, runAll, storedNames, writeSamples } from "../support/sample-keys.ts";
import { startCluster, startStandalone } from "../support/servers.ts";
import { until } from "../support/until.ts";

const PINNED = "__slotless:p0{ta3}";
const DATABASE_5 = "__slotless:d5:0hgi";

function command(backend, parameters, ...options) {
  return ["migrate", ...flags({ backend: backend.url, ...parameters }), ...options];
}

async function migrate(backend, parameters, ...options) {
  const { status, stdout, log } = await runCli(command(backend, parameters, ...options));
  expect(status, log).toBe(0);
  return stdout;
}

describe.concurrent("slotless migrate", () => {
  test("moves keys of every type, with their expiries, into pins and out again", async () => {
    await using cluster = await startCluster();
    await using plain = await startProxy(cluster);
    const databases = [0, 2, 5];
    let keys = [];
    for (const db of databases) {
      using client = await plain.connect({ db });
      keys = [...(await writeSamples(client, "bull:")), ...(await writeSamples(client, "other:"))];
    }
    const readAll = (proxy) =>
      Promise.all(
        databases.map(async (db) => {
          using client = await proxy.connect({ db });
          return await readKeys(client, keys);
        }),
      );
    const contents = await readAll(plain);
    const names = await storedNames(cluster);
    const pins = { pin: "bull:", pin_database: 2 };

    const record = await recordOf(cluster);
    const plan = await migrate(cluster, pins, "--dry-run");
    expect(plan).toContain(`Database 0: ${keys.length / 2} keys to move.\nDatabase 2: ${keys.length} keys to move.`);
    expect([await storedNames(cluster), await recordOf(cluster)]).toEqual([names, record]);

    expect(await migrate(cluster, pins)).toContain(`Moved ${2 * keys.length} keys`);
    await using pinned = await startProxy(cluster, pins);
    expect(await readAll(pinned)).toEqual(contents);
    expect(await migrate(cluster, pins)).toContain("Nothing was changed");

    await migrate(cluster, {});
    expect(await storedNames(cluster)).toEqual(names);
    await until(() => plain.call("EXISTS", "bull:text").catch(() => false));
    expect(await readAll(plain)).toEqual(contents);
  });

  test.if(FULL)("can be killed halfway, and proxies refuse its keys until it has run again", async () => {
    await using cluster = await startCluster();
    await using old = await startProxy(cluster);
    using client = await old.connect();
    const keys = Array.from({ length: 20_000 }, (_, i) => `bull:${i}`);
    await runAll(client, [...keys.map((key) => ["SET", key, key]), "SET other v"]);
    const home = await cluster.primaryOf(PINNED);
    const slot = await cluster.slotOf(PINNED);
    // Holding back the writes of one source keeps the run from ending, with keys under both names.
    const source = cluster.primaries.find((primary) => primary !== home);
    await source.call("CLIENT", "PAUSE", 20_000, "WRITE");

    await using killed = spawnCli(command(cluster, { pin: "bull:" }));
    await until(async () => (await source.info("clients")).blocked_clients > 0);
    await killed.kill();
    await source.call("CLIENT", "UNPAUSE");
    expect(await home.call("CLUSTER", "COUNTKEYSINSLOT", slot)).toBeWithin(100, keys.length);

    await until(async () => String((await client.pipeline(["GET bull:1"]))[0]).includes("slotless migrate"));
    expect(await client.call("GET", "other")).toBe("v");
    await expect(startProxy(cluster, { pin: "bull:" })).rejects.toThrow("unfinished");

    await migrate(cluster, { pin: "bull:" });
    expect(await storedNames(cluster)).toEqual([...keys.map((key) => PINNED + key), RECORD, "other"].sort());
    expect(await home.call("MGET", ...keys.map((key) => PINNED + key))).toEqual(keys);
  });

  test("overwrites a different key only when told to", async () => {
    await using cluster = await startCluster();
    await direct(cluster, "SET", "bull:clash", "moving");
    await direct(cluster, "SET", `${PINNED}bull:clash`, "in the way");
    // The same members in another order are no conflict.
    const members = Array.from({ length: 600 }, (_, i) => `m${i}`);
    await direct(cluster, "SADD", "bull:same", ...members);
    await direct(cluster, "SADD", `${PINNED}bull:same`, ...members.toReversed());
    const names = await storedNames(cluster);

    const { status, stdout, stderr } = await runCli(command(cluster, { pin: "bull:" }));
    expect([status, await storedNames(cluster)]).toEqual([1, names]);
    expect(stdout).toContain("1 key in the way");
    expect(stderr).toMatch(/"bull:clash" in database 0.*--replace/);

    expect(await migrate(cluster, { pin: "bull:" }, "--replace")).toContain("1 key to overwrite");
    expect(await direct(cluster, "GET", `${PINNED}bull:clash`)).toBe("moving");
    expect(await storedNames(cluster)).toEqual([`${PINNED}bull:clash`, `${PINNED}bull:same`, RECORD]);
  });

  test("waits for a value in escrow, which no new pin may hide", async () => {
    await using cluster = await startCluster();
    const [source, destination] = ["a", "bull:1"].map((stored) => ({ database: 0, stored }));
    await direct(cluster, "HSET", journalKey(0), "id", JSON.stringify({ kind: "key", source, destination }));
    await expect(startProxy(cluster, { pin: "bull:" })).rejects.toThrow("move across slots is unfinished");

    await using waiting = spawnCli(command(cluster, { pin: "bull:" }));
    await waiting.logged("Waiting for moves");
    await direct(cluster, "SET", "bull:1", "delivered");
    await direct(cluster, "DEL", journalKey(0));
    expect(await waiting.exited).toBe(0);
    expect(await direct(cluster, "GET", `${PINNED}bull:1`)).toBe("delivered");
  });

  test.if(FULL)("changes nothing under an unfinished commit", async () => {
    await using relayed = await startRelayed();
    const { cluster, relays, proxy } = relayed;
    await proxy.call("SET", "a", "moved");
    {
      // It is decided, and no part is applied.
      const reached = Promise.withResolvers();
      const applies = /DEL\r\n\$\d+\r\n\S+part:/;
      for (const relay of relays)
        relay.intercept = (sent) => (applies.test(sent) ? new Promise(() => reached.resolve()) : undefined);
      proxy.call("RENAME", "a", "bull:1").catch(() => {});
      await reached.promise;
      await proxy.kill();
      for (const relay of relays) relay.intercept = undefined;
    }
    const state = async () => [await storedNames(cluster), await cluster.primaries[2].call("GET", RECORD)];
    const before = await state();
    expect(before[0].join()).toMatch(/}value:/);
    const [migrated, refusal] = await Promise.all([
      runCli(command(cluster, { pin: "bull:" })),
      startProxy(cluster, { pin: "bull:" }).catch(String),
    ]);
    for (const text of [migrated.stderr, refusal]) expect(text).toContain("a commit across slots is unfinished");
    expect(await state()).toEqual(before);

    await using _finisher = await startProxy(cluster);
    await migrate(cluster, { pin: "bull:" });
    expect(await storedNames(cluster)).toEqual([`${PINNED}bull:1`, RECORD]);
  });

  test("follows a slot that is half moved", async () => {
    await using cluster = await startCluster();
    await direct(cluster, "SET", "bull:1", "v");
    const { target, finish } = await cluster.beginMoveOf(PINNED);
    await migrate(cluster, { pin: "bull:" });
    await finish();
    expect(await target.call("GET", `${PINNED}bull:1`)).toBe("v");
  });

  test("joins prefixed databases with a backend's own, and leaves no key of the proxy's", async () => {
    await using server = await startStandalone();
    using client = await server.connect();
    await runAll(client, [`SET ${DATABASE_5}a 1`, `SET ${PINNED}bull:1 2`, "SELECT 5", "SET b 3"]);
    await migrate(server, {});
    expect([await storedNames(server), await storedNames(server, 5)]).toEqual([["bull:1"], ["a", "b"]]);
  });

  test("turns a backend's own databases into prefixes when they are too few", async () => {
    await using server = await startStandalone();
    using client = await server.connect();
    await runAll(client, ["SET __slotless:d255:0a7sa 1", "SELECT 5", "SET b 2"]);
    const { stderr } = await runCli(command(server, { databases: 100 }));
    expect(stderr).toContain("database 255 holds keys");

    await migrate(server, {});
    await using proxy = await startProxy(server);
    using reader = await proxy.connect();
    expect(await reader.pipeline(["SELECT 255", "GET a", "SELECT 5", "GET b"])).toEqual(["OK", "1", "OK", "2"]);
  });
});
