import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import fc from "fast-check";
import { Mapping } from "../../src/keyspace/mapping.ts";
import { pinBehind } from "../../src/keyspace/pins.ts";
import { bullmq, bullmqOnItsNodes } from "../apps/bullmq.ts";
import { backends, FULL, startPair } from "../support/differential.ts";
import { flags, runCli, startProxy } from "../support/proxy.ts";
import { runAll, storedNames } from "../support/sample-keys.ts";
import { scanAll } from "../support/scans.ts";
import { startCluster, startStandalone } from "../support/servers.ts";
import { subscriber } from "../support/subscribers.ts";

const KEYS = [
  "q",
  "q:",
  "q::",
  "q:a",
  "q:a:",
  "q:a:1",
  "q:a:{x}",
  "q:ab:1",
  "q:b:1:2",
  "q:\xff\x00:1",
  "q:p1:1",
  "other",
];
const NAMES = Array.from({ length: 12 }, (_, i) => `q:n${i}`);
const script = (text, keys, ...args) => ["EVAL", text, keys.length, ...keys, ...args];

test("overlapping pins of both kinds keep the promise of each, however a key is read", () => {
  const text = (minLength, maxLength) => fc.string({ unit: fc.constantFrom("a", "b", ":"), minLength, maxLength });
  const list = fc.array(text(1, 3), { maxLength: 3 });
  const property = fc.property(list, list, text(0, 5), text(0, 2), (pins, pinEach, key, more) => {
    const mapping = new Mapping({ databases: 2, native: false, cluster: true, pins, pinEach, pinnedDatabases: [] });
    const names = mapping.names(1);
    const prefix = names.prefixOf(key);
    const promised = [
      ...pins.filter((pin) => key.startsWith(pin)),
      ...pinEach.filter((each) => key.startsWith(each)).map((each) => pinBehind(each, key)),
    ];
    expect(names.prefixOfBytes(Buffer.from(`x${key}:`), 1, 1 + key.length).text).toBe(prefix.text);
    expect(mapping.pinnedSlotOf(key) ?? -1).toBe(prefix.slot);
    for (const pin of promised) {
      if (key.startsWith(pin)) expect(names.prefixOf(pin + more).text).toBe(prefix.text);
    }
    if (names.settlesPrefix(key)) expect(names.prefixOf(key + more).text).toBe(prefix.text);
  });
  fc.assert(property, { numRuns: 3000, seed: 1 });
});

describe.each(backends.filter(({ cluster }) => cluster))("$name", (backend) => {
  let pair;
  beforeAll(async () => {
    pair = await startPair(backend, { pin_each: ["q:", "bull:"], pin: "q:p" });
  });
  afterAll(() => pair.stop());

  test("each name has one slot, with or without its colon, and the names spread over all shards", async () => {
    await pair.flush();
    await pair.proxy.call("MSET", ...NAMES.flatMap((name) => ["", ":a", ":{b}:c"].flatMap((end) => [name + end, 1])));
    const stored = (await storedNames(pair.backend)).filter((name) => name.includes("q:"));
    const slots = await Promise.all(stored.map((name) => pair.backend.slotOf(name)));
    const places = new Set(stored.map((name, at) => `${/q:n\d+/.exec(name)} ${slots[at]}`));
    expect([stored.length, places.size, new Set(slots).size]).toEqual([36, 12, 12]);
    expect(new Set(await Promise.all(slots.map((slot) => pair.backend.ownerOf(slot)))).size).toBe(3);
  });

  test.each([0, 5])("commands and scripts in database %d answer as a standalone does", async (db) => {
    const key = fc.constantFrom(...KEYS);
    const command = fc
      .tuple(key, key, fc.constantFrom("", ":", "b:1", ":1", ":a"))
      .chain(([x, y, end]) =>
        fc.constantFrom(
          ["INCR", x],
          ["MSET", x, 1, y, 2],
          ["MGET", x, y],
          ["RENAME", x, y],
          ["KEYS", `${x}*`],
          ["KEYS", x],
          ["KEYS", `q:?${end}`],
          ["DBSIZE"],
          script("return {KEYS, redis.call('INCR', KEYS[1]), redis.call('GET', KEYS[2])}", [x, y]),
          script("return redis.call('INCR', KEYS[1] .. 'b:1')", [x]),
          script("return redis.call('INCR', KEYS[1] .. ARGV[1])", [x], end),
          script("return {KEYS[1], redis.call('INCR', KEYS[1] .. ':1'), redis.call('INCR', KEYS[1])}", [x]),
        ),
      );
    await pair.fuzz(command, { db, protocol: 2, length: 50, runs: FULL ? 60 : 12 });
    await pair.compare([...KEYS.map((each) => ["SET", each, 1]), "KEYS *"], { db, protocol: 2 });
    using client = await pair.proxy.connect({ db });
    for (const pattern of ["q*", "q:*", "q:a*", "q:a:*", "q:[ab]:1*", "*:1"]) {
      const { found } = await scanAll(client, (cursor) => ["SCAN", cursor, "MATCH", pattern]);
      expect(found, pattern).toEqual((await client.call("KEYS", pattern)).sort());
      await pair.compare([["KEYS", pattern]], { db, protocol: 2, flush: false });
    }
  });

  test("a script's runtime finds a name's place by itself, in a script and in a function", async () => {
    const body = "for _, key in ipairs(cjson.decode(args[1])) do redis.call('INCR', key) end return 1";
    const library = `#!lua name=each\nredis.register_function('bump', function(keys, args) ${body} end)`;
    const calls = NAMES.flatMap((name) => {
      const args = [1, `${name}:1`, JSON.stringify([name, `${name}:2`])];
      return [
        ["EVAL", `local args = ARGV ${body}`, ...args],
        ["FCALL", "bump", ...args],
        ["MGET", name, `${name}:2`],
      ];
    });
    await pair.compare([["FUNCTION", "LOAD", library], ...calls], { db: 5, protocol: 2 });
    const stepped = await pair.proxy.metric("stepped_scripts_total");
    await pair.compare(calls, { protocol: 2 });
    expect(await pair.proxy.metric("stepped_scripts_total")).toBe(stepped);
  });

  test("patterns hear notifications, channels and tracking of every name", async () => {
    const heard = async (side) => {
      await side.call("CONFIG", "SET", "notify-keyspace-events", "K$");
      const patterns = ["__keyspace@0__:q:*", "__keyspace@0__:q:n1*", "__keyspace@0__:q:n1:*", "q:*"];
      using listener = await subscriber(side, [
        ["PSUBSCRIBE", ...patterns],
        "SUBSCRIBE q:n3:news __keyspace@0__:q:n2:k",
      ]);
      using tracker = await side.connect({ protocol: 3 });
      await tracker.call("CLIENT", "TRACKING", "ON", "BCAST", "PREFIX", "q:n5:");
      using client = await side.connect();
      const replies = await client.pipeline(NAMES.flatMap((name) => [`SET ${name}:k 1`, `PUBLISH ${name}:news m`]));
      const messages = (await listener.received(12 + 3 + 1 + 12 + 2)).map(String).sort();
      await side.call("CONFIG", "SET", "notify-keyspace-events", "");
      return [replies, messages, await tracker.readPush()];
    };
    expect(await heard(pair.proxy)).toEqual(await heard(pair.reference));
  });

  test("BullMQ's queues have a slot each, and their scripts run on its node", async () => {
    await pair.flush();
    await bullmqOnItsNodes(pair.proxy, ["mail", "video"]);
    const tags = (await storedNames(pair.backend)).flatMap((name) => /\{\w+\}bull:\w+:/.exec(name) ?? []);
    expect([...new Set(tags)].sort()).toEqual(["{h0e}bull:mail:", "{ccc}bull:video:"].sort());
    // Its scripts are trusted by now, and a flow's children must still be added at one instant.
    await bullmq["runs a flow over two queues"](pair.proxy);
  });
});

test.if(FULL)("import and migrate move keys into pin_each, from it to a pin, and back", async () => {
  await using source = await startStandalone();
  await using cluster = await startCluster();
  using writer = await source.connect({ db: 5 });
  await runAll(
    writer,
    KEYS.map((key) => ["SET", key, key]),
  );
  const succeeds = async (words, parameters) => {
    const { status, log } = await runCli([...words, ...flags({ backend: cluster.url, ...parameters })]);
    expect(status, log).toBe(0);
    await using proxy = await startProxy(cluster, parameters);
    using client = await proxy.connect({ db: 5 });
    expect([await client.call("MGET", ...KEYS), await client.call("DBSIZE")]).toEqual([KEYS, KEYS.length]);
  };
  await succeeds(["import", source.url], { pin_each: "q:" });
  const { log } = await runCli(flags({ backend: cluster.url, port: 0, pin: "q:" }));
  expect(log).toMatch(/would hide 10 keys.*recorded pins: each behind/);
  await succeeds(["migrate"], { pin: "q:" });
  await succeeds(["migrate"], { pin_each: "q:" });
});
