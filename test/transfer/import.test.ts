import { describe, expect, test } from "bun:test";
import { backends, FULL } from "../support/differential.ts";
import { flags, runCli, spawnCli, startProxy } from "../support/proxy.ts";
import { startRelay } from "../support/relay.ts";
import { direct, RECORD, readKeys, recordOf, runAll, storedNames, writeSamples } from "../support/sample-keys.ts";
import { startCluster, startStandalone } from "../support/servers.ts";
import { until } from "../support/until.ts";

function command(source, backend, parameters = {}, ...options) {
  return ["import", source.url ?? source, ...flags({ backend: backend.url, ...parameters }), ...options];
}

async function importFrom(...args) {
  const { status, stdout, log } = await runCli(command(...args));
  expect(status, log).toBe(0);
  return stdout;
}

async function failure(...args) {
  const { status, stderr } = await runCli(command(...args));
  expect(status).not.toBe(0);
  return stderr.trim().split("\n").at(-1);
}

async function expectSame(source, copy, keys, db = 0) {
  using original = await source.connect({ db });
  using client = await copy.connect({ db });
  expect(await readKeys(client, keys)).toEqual(await readKeys(original, keys));
}

const servers = backends.filter(({ cluster }) => cluster);
const crossings = servers.flatMap((from) => servers.filter((to) => to !== from).map((to) => ({ from, to })));
const hasFieldExpiry = ({ major }) => major >= 8;

describe.concurrent("slotless import", () => {
  test("copies every database under the mapping, and can be run again", async () => {
    await using source = await startStandalone({ password: "p@ss" });
    await using cluster = await startCluster({ password: "other" });
    let keys = [];
    for (const db of [0, 2, 15]) {
      using client = await source.connect({ db });
      keys = [...(await writeSamples(client, "bull:")), ...(await writeSamples(client, ""))];
    }
    await source.call("FUNCTION", "LOAD", "#!lua name=tools\nredis.register_function('f', function() end)");
    // The source may have been a backend. The proxy's own keys are no data.
    const reserved = ["commits", "part:w.1:1", "value:w.2"].map((name) => `__slotless:x{1bz}${name}`);
    for (const name of reserved) await source.call("SET", name, "own");
    const pins = { pin: "bull:", pin_database: 2 };

    const report = await importFrom(source, cluster, pins);
    expect(report).toContain(`Verified database 15: ${keys.length} keys`);
    expect(report).toContain("Function libraries: 1");
    expect((await recordOf(cluster)).databasesInUse).toEqual([2, 15]);
    expect((await storedNames(cluster)).filter((name) => name.includes("__slotless:x"))).toEqual([RECORD]);
    await using proxy = await startProxy(cluster, pins);
    for (const db of [0, 2, 15]) await expectSame(source, proxy, keys, db);
    expect(await proxy.call("FCALL", "f", 0)).toBe(null);

    expect(await importFrom(source, cluster, pins)).toContain(`0 keys (0 replaced); ${3 * keys.length} already there`);
    expect(await failure(source, cluster)).toContain("slotless migrate");
  });

  test("copies by type where payloads cannot be used", async () => {
    await using source = await startStandalone();
    await using target = await startStandalone({ args: ["--rename-command", "RESTORE", ""] });
    using client = await source.connect();
    const keys = await writeSamples(client, "");
    await importFrom(source, target);
    await expectSame(source, target, keys);
    expect(await storedNames(target)).toEqual(keys.toSorted());
  });

  test("stops on any difference, unless told to replace", async () => {
    await using source = await startStandalone();
    await using target = await startStandalone();
    using client = await source.connect();
    const keys = await writeSamples(client, "");
    await importFrom(source, target);
    // A source that has not changed is listed once.
    expect((await source.primary.info("commandstats")).cmdstat_scan).toMatch(/^calls=1,/);

    const changes = [
      "SET text abcd",
      "PERSIST expiring",
      "LSET list 2 z",
      "ZINCRBY zset 1e-9 a",
      "HSET hash field other",
      "XCLAIM stream workers first 0 5-1",
    ];
    await runAll(client, [...changes, ["SREM", "set", "member 7"], "SADD set new"]);
    expect(await failure(source, target)).toMatch(/is already in the backend.*--replace/);
    expect(await target.call("GET", "text")).toBe("\x00\xff\r\n");

    expect(await importFrom(source, target, {}, "--replace")).toContain("Copied 7 keys (7 replaced)");
    await expectSame(source, target, keys);
  });

  test("copies keys too big for one payload, and leaves none half built", async () => {
    await using source = await startStandalone();
    await using target = await startStandalone({ args: ["--proto-max-bulk-len", "6mb"] });
    using client = await source.connect();
    const noise = () => Buffer.from(crypto.getRandomValues(new Uint8Array(3000))).toString("latin1");
    await runAll(
      client,
      Array.from({ length: 2500 }, noise).flatMap((value, i) => [
        ["RPUSH", "list", value],
        ...(i < 1000 ? [["APPEND", "string", value]] : []),
        ...(i < 1000 ? [["XADD", "stream", "*", "field", value]] : []),
      ]),
    );

    // This makes each copy fail at its last step.
    await source.call("ACL", "SETUSER", "default", "-pexpiretime");
    expect(await failure(source, target)).toContain("could not copy");
    expect(await storedNames(target)).toEqual([]);
    await source.call("ACL", "SETUSER", "default", "+pexpiretime");
    await target.call("RPUSH", "__slotless:x{1bz}draft:left-by-a-killed-run", "x");

    await importFrom(source, target);
    expect(await storedNames(target)).toEqual(["list", "stream", "string"]);
    expect(await target.call("DEBUG", "DIGEST")).toBe(await source.call("DEBUG", "DIGEST"));
  });

  test("fails its verification when a key was written during the copy", async () => {
    await using source = await startStandalone();
    await using target = await startStandalone();
    await source.call("SET", "early", "v");
    await target.call("CLIENT", "PAUSE", 20_000, "WRITE");
    await using running = spawnCli(command(source, target));
    await until(async () => (await target.primary.info("clients")).blocked_clients > 0);
    await source.call("MSET", "late", "v", "early", "changed");
    await target.call("CLIENT", "UNPAUSE");

    expect(await running.exited).toBe(1);
    expect(running.stderr).toContain("lacks or differs in 2 keys");
  });

  test.if(FULL)("fails its verification after any change of either side behind the copy", async () => {
    await using source = await startStandalone();
    await using target = await startStandalone();
    await using relay = await startRelay(target.primary);
    using original = await source.connect();
    using copy = await target.connect();
    await runAll(original, ["SET text v", "RPUSH list v"]);
    const changes = [
      [copy, "SET text other"],
      [copy, "PEXPIRE text 900000"],
      [copy, "DEL list"],
      [copy, "LSET list 0 other"],
      [original, "SET text other"],
    ];
    for (const [client, change] of changes) {
      await target.call("FLUSHALL");
      relay.requests = "";
      relay.intercept = (request) => {
        if (!request.includes("SCAN") || !relay.requests.includes("RESTORE")) return;
        relay.intercept = undefined;
        return runAll(client, [change]);
      };
      expect(await failure(source, relay)).toContain("lacks or differs in 1 key");
    }
  });

  test("reports keys that only the backend has, and removes them on request", async () => {
    await using source = await startStandalone({ args: ["--databases", "2"] });
    await using cluster = await startCluster();
    await using proxy = await startProxy(cluster, { pin: "bull:" });
    using client = await proxy.connect();
    await runAll(client, ["MSET stale v bull:stale v", "SELECT 5", "SET kept v"]);
    await source.call("MSET", "kept", "v", "__slotless:direct", "v");

    const { status, stdout, stderr } = await runCli(command(source, cluster, { pin: "bull:" }));
    expect([status, stdout.includes("Verified")]).toEqual([1, false]);
    expect(stderr).toMatch(/only the backend has 3 keys.*--remove-extra/);
    expect(await proxy.call("DBSIZE")).toBe(4);

    expect(await importFrom(source, cluster, { pin: "bull:" }, "--remove-extra")).toContain("database 0: 2 keys");
    expect((await proxy.call("KEYS", "*")).sort()).toEqual(["__slotless:direct", "kept"]);
    expect(await client.call("DBSIZE")).toBe(0);
  });

  test.each(servers.filter(({ name }) => /^redis\S* 8/i.test(name)))(
    "compares the vector sets of a $name",
    async ({ server }) => {
      await using source = await startStandalone({ server });
      await using target = await startStandalone({ server });
      using client = await source.connect();
      await runAll(
        client,
        Array.from({ length: 200 }, (_, i) => `VADD vectors VALUES 3 ${i} ${i % 7} 1 member${i}`),
      );
      await importFrom(source, target);
      expect(await importFrom(source, target)).toContain("1 already there");
      for (const change of ["VADD vectors VALUES 3 9 -9 9 member5", "VSETATTR vectors member6 {}"]) {
        await runAll(client, [change]);
        expect(await importFrom(source, target, {}, "--replace")).toContain("1 replaced");
      }
    },
  );

  test("names what is wrong with a source, and copies nothing", async () => {
    await using source = await startStandalone({ password: "secret" });
    await using cluster = await startCluster({ shards: 1 });
    using client = await source.connect();
    await runAll(client, ["SET a v", "SELECT 9", "SET b v"]);

    expect(await failure("old-host:6379", cluster)).toContain("the URL to import from must start with");
    expect(await failure(`redis://:wrong@${source.primary.address}`, cluster)).toContain("WRONGPASS");
    expect(await failure(cluster, cluster)).toContain("is the backend itself");
    expect(await failure(source, source)).toContain("is the backend itself");
    expect(await failure(source, cluster, { databases: 9 })).toContain("keys in database 9");
    expect(await storedNames(cluster)).toEqual([RECORD]);
    expect(await direct(source, "GET", "a")).toBe("v");
  });

  test.each(crossings)("copies from the server of a $from.name to a $to.name", async ({ from, to }) => {
    await using source = await startStandalone({ server: from.server });
    await using cluster = await startCluster({ server: to.server, shards: 1 });
    using client = await source.connect();
    const keys = await writeSamples(client, "");
    await importFrom(source, cluster);
    await expectSame(source, cluster.primaries[0], keys);
    if (!hasFieldExpiry(from)) return;

    const expiry = Date.now() + 1_000_000;
    await runAll(client, ["HSET fields a 1 b 2", `HPEXPIREAT fields ${expiry} FIELDS 1 a`]);
    if (!hasFieldExpiry(to)) return expect(await failure(source, cluster)).toContain("fields that expire");
    await importFrom(source, cluster);
    expect(await direct(cluster, "HPEXPIRETIME", "fields", "FIELDS", 2, "a", "b")).toEqual([expiry, -1]);
  });
});
