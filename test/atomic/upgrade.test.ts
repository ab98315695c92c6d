// Against the real release 0.2.2, of stored format 1, which is taken from the repository's history.
import { afterAll, test as always, beforeAll, describe, expect } from "bun:test";
import { symlinkSync } from "node:fs";
import { join } from "node:path";
import { Sandbox } from "../../src/cli/local/sandbox.ts";
import { JOURNAL_SLOTS, journalKey } from "../../src/keyspace/reserved-keys.ts";
import { backends, FULL } from "../support/differential.ts";
import { ROOT, startProxy } from "../support/proxy.ts";
import { holdRequest, relayCluster } from "../support/relay.ts";
import { direct, RECORD, readKeys, runAll, storedNames, writeSamples } from "../support/sample-keys.ts";
import { startCluster } from "../support/servers.ts";
import { until } from "../support/until.ts";

const RELEASE = "02f4d5c4e80e95558322e27b5ec6706b85bd5713";
/** A shallow clone or an archive has no history. */
const hasRelease = Bun.spawnSync(["git", "-C", ROOT, "cat-file", "-e", RELEASE]).success;
const test = always.skipIf(!hasRelease);
const FAR = 4102444800123;
const IN_TIME = { timeout: 30_000 };
const PATIENT = { backend_timeout: 30_000 };
/** Valkey 9 gets databases of its own, and on the others they are prefixes. */
const clusters = backends
  .filter(({ cluster }) => cluster)
  .map(({ name, server, major }) => {
    const native = name.startsWith("Valkey") && major >= 9;
    return { name, server, native, args: native ? ["--cluster-databases", 16] : [] };
  });

let sandbox;
beforeAll(async () => {
  sandbox = new Sandbox();
  if (!hasRelease) return;
  await Bun.$`git -C ${ROOT} archive ${RELEASE} src package.json tsconfig.json | tar -x -C ${sandbox.folder}`;
  symlinkSync(join(ROOT, "node_modules"), join(sandbox.folder, "node_modules"));
});
afterAll(() => sandbox.stop());

function startOld(backend, parameters) {
  return startProxy(backend, parameters, { command: [process.execPath, join(sandbox.folder, "src/main.ts")] });
}

async function through(proxy, db, commands) {
  using client = await proxy.connect({ db });
  return await runAll(client, commands);
}

/** A cluster behind relays. Its nodes have the scripts of a move, so each step of one is one request. */
async function startWarm(options) {
  const parts = new AsyncDisposableStack();
  const cluster = parts.use(await startCluster(options));
  const relays = parts.use(await relayCluster(cluster));
  const old = parts.use(await startOld(relays[0], PATIENT));
  await through(old, 0, ["SET a 1", "RENAME a b", "DEL b"]);
  return { cluster, relays, old, [Symbol.asyncDispose]: () => parts.disposeAsync() };
}

/** The request with which each step begins, after the move is in its journal. */
const STEPS = {
  take: ["escrow:", 1],
  delivery: ["staged:", 0],
  "end of the escrow": ["UNLINK", 0],
  "end of the receipt": ["\r\nDEL\r\n", 0],
  "end of the entry": ["HDEL", 0],
};

async function killBefore(step, relays, old, db, command) {
  // Never released, or the request might still reach its node.
  const held = holdRequest(relays, ...STEPS[step]);
  using client = await old.connect({ db });
  client.send(...command.split(" "));
  await held.reached;
  await old.kill();
  for (const relay of relays) relay.intercept = undefined;
}

/** In every database that the backend has of those given. */
async function escrows(cluster, databases = [0]) {
  const names = await Promise.all(databases.map((db) => storedNames(cluster, db).catch(() => [])));
  return names.flat().filter((name) => name.includes("}escrow:"));
}

test.concurrent.each(clusters)(
  "a rolling upgrade and the way back keep all data, on $name",
  async ({ server, args }) => {
    await using cluster = await startCluster({ server, args });
    const pins = { pin: "bull:", pin_database: 2 };
    await using old = await startOld(cluster, pins);
    const databases = [0, 2, 5];
    let keys;
    for (const db of databases) {
      using client = await old.connect({ db });
      keys = [...(await writeSamples(client, "bull:")), ...(await writeSamples(client, "__slotless:x"))];
      keys.push(...(await writeSamples(client, "other:")));
    }
    const sha = await old.call("SCRIPT", "LOAD", "return redis.call('GET', KEYS[1])");
    const readAll = (proxy) =>
      Promise.all(
        databases.map(async (db) => {
          using client = await proxy.connect({ db });
          return [await readKeys(client, keys), (await client.call("KEYS", "*")).sort(), await client.call("DBSIZE")];
        }),
      );
    const [contents, record] = [await readAll(old), await direct(cluster, "GET", RECORD)];
    for (const node of cluster.primaries) await node.call("SCRIPT", "FLUSH");

    await using current = await startProxy(cluster, pins);
    expect(await readAll(current)).toEqual(contents);
    expect(await current.call("EVALSHA", sha, 1, "bull:expiring")).toBe("soon");
    expect(await direct(cluster, "GET", RECORD)).toBe(record);

    // Each rewrites the record to note a database, and the old one reads it to do so.
    await through(current, 7, ["MULTI", "RPUSH a 1 2", "LMOVE a b LEFT LEFT", "EXEC"]);
    await through(old, 8, ["SET a 1", "RENAME a b"]);
    expect(await through(old, 7, ["LMOVE a b LEFT LEFT"])).toEqual(["2"]);
    expect(await through(current, 8, ["MGET a b"])).toEqual([[null, "1"]]);
    expect(old.log).not.toContain("refusing");

    await Promise.all([old.kill("SIGTERM"), current.kill("SIGTERM")]);
    await using again = await startOld(cluster, pins);
    expect(await readAll(again)).toEqual(contents);
    expect(await through(again, 7, ["LRANGE b 0 -1"])).toEqual([["2", "1"]]);
  },
);

test("0.2.2 refuses a backend with pin_each, whether it runs or starts", async () => {
  await using cluster = await startCluster();
  await using old = await startOld(cluster);
  await using current = await startProxy(cluster, { pin_each: "bull:" });
  await current.call("SET", "bull:mail:id", 1);
  await expect(old.call("GET", "bull:mail:id")).rejects.toThrow("format version 3");
  await expect(startOld(cluster)).rejects.toThrow("format version 3");
});

describe("a move of 0.2.2", () => {
  /** `$a` is on the last shard and `$b` on the first. */
  const KINDS = [
    {
      db: 0,
      setup: ["RPUSH $a 1 2", "RPUSH $b 3"],
      move: "LMOVE $a $b LEFT RIGHT",
      read: ["LRANGE $a 0 -1", "LRANGE $b 0 -1"],
    },
    { db: 5, setup: ["SADD $a 1 2"], move: "SMOVE $a $b 2", read: ["SMEMBERS $a", "SMEMBERS $b"] },
    {
      db: 5,
      setup: [`SET $a moved PXAT ${FAR}`, "SET $b replaced"],
      move: "RENAME $a $b",
      read: ["MGET $a $b", "PEXPIRETIME $b"],
    },
  ];

  test.concurrent.each(clusters)(
    "is finished once, whichever step its proxy was killed before, on $name",
    async ({ server, args, native }) => {
      await using warm = await startWarm({ server, args });
      const { cluster, relays } = warm;
      await warm.old.kill();
      const cases = Object.keys(STEPS).flatMap((step, at) =>
        KINDS.filter((_, i) => FULL || step === "delivery" || i === at % 3).map((kind) => ({ step, ...kind })),
      );
      const on = (name, commands) => commands.map((command) => command.replace(/\$(.)/g, `{$1}${name}`));
      const journals = JOURNAL_SLOTS.map(journalKey);
      const onJournal = async (db, command, key, ...args) => {
        using node = await cluster.primaries[journals.indexOf(key)].connect({ db: native ? db : 0 });
        return await node.call(command, key, ...args);
      };
      const entries = [];
      for (const [at, { step, db, setup, move }] of cases.entries()) {
        await using old = await startOld(relays[0], PATIENT);
        await through(old, db, on(at, setup));
        await killBefore(step, relays, old, db, on(at, [move])[0]);
        // Set aside, or the next old proxy would finish it.
        for (const key of journals) {
          const fields = await onJournal(db, "HGETALL", key);
          if (fields.length > 0) entries.push([db, "HSET", key, ...fields]);
          await onJournal(db, "DEL", key);
        }
      }
      for (const entry of entries) await onJournal(...entry);
      const inEscrow = cases.filter(({ step }) => step === "delivery" || step === "end of the escrow");
      expect([entries.length, (await escrows(cluster, [0, 5])).length]).toEqual([cases.length, inEscrow.length]);

      await using proxy = await startProxy(cluster);
      await until(async () => (await proxy.metric("recovered_moves_total")) === inEscrow.length, IN_TIME);
      expect(await escrows(cluster, [0, 5])).toEqual([]);
      for (const [at, { step, db, setup, move, read }] of cases.entries()) {
        // The same in one slot, where the node itself moves the value.
        const oracle = on(`${at}`, [...setup, ...(step === "take" ? [] : [move]), ...read]).map((command) =>
          command.replace(/\{(.)\}/g, "{oracle}$1"),
        );
        const expected = (await through(proxy, db, oracle)).slice(-read.length);
        expect(await through(proxy, db, on(at, read)), `${move} before the ${step}`).toEqual(expected);
      }
      // Receipts and entries stay for a while, and must not be counted.
      await through(proxy, 5, ["FLUSHDB"]);
      const [size, names] = await through(proxy, 0, ["DBSIZE", "KEYS *"]);
      expect(size).toBe(names.length);
      if (!FULL || server !== backends[0].server) return;
      const reserved = async () => (await storedNames(cluster)).filter((name) => name.startsWith("__slotless:x"));
      await until(async () => Bun.deepEquals(await reserved(), [RECORD]), { timeout: 70_000 });
    },
    200_000,
  );

  test.if(FULL).concurrent.each([
    ["recovery", [["2"], ["1"]]],
    ["FLUSHALL", [[], []]],
    ["FLUSHDB", [[], []]],
  ])("that is still on its way adds nothing after %s", async (event, lists) => {
    await using warm = await startWarm();
    const { cluster, relays, old } = warm;
    await old.call("RPUSH", "a", 1, 2);
    using held = holdRequest(relays, ...STEPS.delivery);
    const reply = old.call("LMOVE", "a", "b", "LEFT", "LEFT");
    await held.reached;
    await old.freeze();
    await using proxy = await startProxy(relays[0]);
    if (event === "recovery") await until(() => proxy.metric("recovered_moves_total"), IN_TIME);
    else await proxy.call(event);
    held.release();
    old.signal("SIGCONT");

    expect(await reply).toBe("1");
    expect(await through(proxy, 0, ["LRANGE a 0 -1", "LRANGE b 0 -1"])).toEqual(lists);
    expect([await proxy.call("DBSIZE"), await escrows(cluster)]).toEqual([lists.flat().length, []]);
  });

  test.concurrent("is cancelled by a flush of its own database and no other", async () => {
    await using warm = await startWarm();
    const { cluster, relays, old } = warm;
    await through(old, 5, ["SADD a member"]);
    await killBefore("delivery", relays, old, 5, "SMOVE a b member");
    await using proxy = await startProxy(cluster);
    await through(proxy, 4, ["FLUSHDB"]);
    const [left, members] = [await escrows(cluster), await through(proxy, 5, ["SMEMBERS b"])];
    expect(left.length + members.flat().length).toBeGreaterThan(0);
    await through(proxy, 5, ["FLUSHDB"]);
    expect([await escrows(cluster), await through(proxy, 5, ["KEYS *"])]).toEqual([[], [[]]]);
  });

  test.concurrent.each([
    ["goes back to its source", null, "a"],
    ["gets a name of its own if its source is taken too", "newer", "slotless-undelivered:*"],
  ])("overwrites nothing newer, and %s", async (_, source, place) => {
    await using warm = await startWarm();
    const { cluster, relays, old } = warm;
    await through(old, 0, ["SET a moved", "SET b replaced"]);
    await killBefore("delivery", relays, old, 0, "RENAME a b");
    await cluster.primaries[0].call("SET", "b", "newer");
    if (source !== null) await cluster.primaries[2].call("SET", "a", source);
    await using proxy = await startProxy(cluster);
    await until(() => proxy.metric("recovered_moves_total"), IN_TIME);
    const [name] = await proxy.call("KEYS", place);
    expect(await proxy.call("MGET", name, "a", "b")).toEqual(["moved", source ?? "moved", "newer"]);
  });

  test.concurrent("is not delivered into a key that a commit is about to remove", async () => {
    await using warm = await startWarm();
    const { cluster, relays, old } = warm;
    await through(old, 0, ["RPUSH a job", "RPUSH b first"]);
    await killBefore("delivery", relays, old, 0, "LMOVE a b LEFT LEFT");
    await using proxy = await startProxy(relays[0], PATIENT);
    using held = holdRequest([relays[1]], "RESTORE", 0);
    const renamed = proxy.call("RENAME", "b", "c");
    await held.reached;
    const waitsOrIsDone = async () => {
      using client = await proxy.connect();
      const { gate_waits_total, recovered_moves_total } = await client.info("proxy");
      return gate_waits_total + recovered_moves_total > 0;
    };
    await until(waitsOrIsDone, IN_TIME);
    held.release();
    await renamed;
    await until(async () => (await escrows(cluster)).length === 0, IN_TIME);
    const lists = await through(proxy, 0, ["LRANGE b 0 -1", "LRANGE c 0 -1"]);
    expect(lists.flat()).toEqual(["job", "first"]);
  });
});
