import { afterAll, beforeAll, beforeEach, describe, expect, test } from "bun:test";
import { parseInfo } from "../support/connection.ts";
import { backends, FULL, startPair } from "../support/differential.ts";
import { startProxy } from "../support/proxy.ts";
import { startStandalone } from "../support/servers.ts";
import { until } from "../support/until.ts";

/** Long enough that a busy machine hardly ever makes a quick command reach it. */
const THRESHOLD_MS = 40;
const SPIN = "for _ = 1, ARGV[1] + 0 do end";
/** No node has it yet, and it builds a key, so it is sent in another form. */
const NEW_SPIN = `${SPIN} return redis.call('GET', KEYS[1] .. 1)`;
const MANY_TURNS = 30_000_000;
/** LCS takes time by the product of two lengths, so little data makes it slow. */
const TEXT = "ab".repeat(3000);

const commandsOf = (entries) => entries.map((entry) => entry[3].join(" "));

describe.each(backends)("$name", (backend) => {
  let pair;
  let admin;
  beforeAll(async () => {
    pair = await startPair(backend, { workers: 2 });
    admin = await pair.proxy.connect();
  });
  beforeEach(() => admin.pipeline([`CONFIG SET slowlog-log-slower-than ${THRESHOLD_MS * 1000}`, "SLOWLOG RESET"]));
  afterAll(() => {
    admin.close();
    return pair.stop();
  });

  async function named(name, options) {
    const client = await pair.proxy.connect(options);
    await client.call("CLIENT", "SETNAME", name);
    return client;
  }

  /** Oldest first, without those of the test's own administration. */
  async function logged() {
    return (await admin.call("SLOWLOG", "GET", -1)).filter((entry) => entry[5] !== "").reverse();
  }

  test("with a threshold of 0 it has a standalone's entries", async () => {
    const commands = [
      "CLIENT SETNAME me",
      "CONFIG SET slowlog-log-slower-than 0",
      "SLOWLOG RESET",
      ...[
        "mSeT a 1 b 2 c 3",
        "get a",
        "PING",
        "SUNIONSTORE u s t",
        "NOSUCH",
        "GET",
        "LLEN a",
        "RPUSH x 1",
        "BLPOP x 0",
      ],
      ["SADD", "many", ...Array(40).keys()],
      ["SET", "long", "v".repeat(129)],
      ["SET", "longer", "v".repeat(100_000)],
      ["EVAL", "return 1", 1, "a", "x"],
      ...["AUTH someone secret", "HELLO 2 AUTH someone secret", "MULTI", "INCR a", "INCR b", "EXEC"],
      ...["MULTI", "INCR c", "DISCARD", "CONFIG SET slowlog-log-slower-than -1", "GET unlogged"],
    ];
    const [actual, expected] = await Promise.all(
      [pair.proxy, pair.reference].map(async (side) => {
        using client = await side.connect({ db: 5 });
        for (const command of commands) await client.pipeline([command]);
        const [length, entries, two] = await client.pipeline(["SLOWLOG LEN", "SLOWLOG GET -1", "SLOWLOG GET 2"]);
        expect(two).toEqual(entries.slice(0, 2));
        expect(entries.map(([id]) => entries[0][0] - id)).toEqual([...Array(length).keys()]);
        expect(new Set(entries.map((entry) => entry[4]))).toEqual(new Set([`127.0.0.1:${client.socket.localPort}`]));
        expect(Math.abs(entries[0][1] - Date.now() / 1000)).toBeLessThan(60);
        return entries.map((entry) => [entry[3], entry[5]]);
      }),
    );
    expect(actual).toEqual(expected);
  });

  test("it keeps the newest slowlog-max-len entries, and hides a secret of the proxy's", async () => {
    await admin.pipeline(["CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 3"]);
    await admin.pipeline(Array.from({ length: 1000 }, (_, at) => `ECHO ${at}`));
    await admin.pipeline(["CONFIG SET backend redis://:secret@127.0.0.1 masterauth secret timeout 0"]);
    expect(commandsOf(await admin.call("SLOWLOG", "GET", -1))).toEqual([
      "CONFIG SET backend (redacted) masterauth (redacted) timeout 0",
      "ECHO 999",
      "ECHO 998",
    ]);
    await admin.call("CONFIG", "SET", "slowlog-max-len", 128);
  });

  test("it names the slow command's client, and none of those that waited behind it", async () => {
    using culprit = await named("nightly-report", { db: 5 });
    const crowd = await Promise.all([1, 2, 3, 4].map(() => named("web", { db: 5 })));
    await culprit.call("MSET", "{k}long", TEXT, "{k}short", "ab");
    const quick = ["GET {k}short", "SET {k}x 1", "LCS {k}long {k}short LEN", ["EVAL", SPIN, 1, "{k}long", 0]];
    let loading = true;
    const load = crowd.map(async (client) => {
      while (loading) await client.pipeline(Array(20).fill(quick).flat());
      client.close();
    });
    await culprit.call("lcs", "{k}long", "{k}long", "LEN");
    await culprit.call("EVAL", SPIN, 1, "{k}long", MANY_TURNS);
    await culprit.pipeline([
      "MULTI",
      "GET {k}short",
      "LCS {k}long {k}long",
      ["EVAL", NEW_SPIN, 1, "{k}x", MANY_TURNS],
      "EXEC",
    ]);
    loading = false;
    await Promise.all(load);

    const entries = await logged();
    const own = entries.filter((entry) => entry[5] === "nightly-report");
    expect(commandsOf(own)).toEqual([
      "lcs {k}long {k}long LEN",
      `EVAL ${SPIN} 1 {k}long ${MANY_TURNS}`,
      "LCS {k}long {k}long",
      `EVAL ${NEW_SPIN} 1 {k}x ${MANY_TURNS}`,
    ]);
    expect(own[0][4]).toBe(`127.0.0.1:${culprit.socket.localPort}`);
    // On a busy machine a node can find a quick command slow too, so each entry is held against the nodes' own.
    const ofNodes = await Promise.all(pair.backend.primaries.map((node) => node.call("SLOWLOG", "GET", -1)));
    const times = new Set(ofNodes.flat().map((entry) => entry[2]));
    expect(entries.filter((entry) => !times.has(entry[2]))).toEqual([]);
    expect(entries.length).toBeLessThan(20);
  });

  test("a command across slots is one entry, and waiting as asked or behind a direct client is none", async () => {
    using client = await named("nightly-report");
    await client.call("MSET", "a", TEXT, "b", TEXT);
    await client.pipeline(["LCS a b LEN", `BLPOP x y ${THRESHOLD_MS / 500}`, `WAIT 1 ${2 * THRESHOLD_MS}`]);
    const node = backend.cluster ? await pair.backend.primaryOf("a") : pair.backend.primary;
    let stalled = true;
    const stall = node.call("LCS", "a", "a", "IDX").finally(() => (stalled = false));
    while (stalled) await client.call("LCS", "a", "{a}absent", "IDX");
    await stall;
    expect(commandsOf(await logged())).toEqual(["LCS a b LEN"]);
  });

  test.if(backend.name.startsWith("Valkey"))("COMMANDLOG has the large requests and replies", async () => {
    const logs = ["large-request", "LARGE-REPLY"];
    const [actual, expected] = await Promise.all(
      [pair.proxy, pair.reference].map(async (side) => {
        using client = await side.connect();
        await client.call(
          "CONFIG",
          "SET",
          "commandlog-request-larger-than",
          5000,
          "commandlog-reply-larger-than",
          9000,
        );
        await client.pipeline(logs.map((log) => `COMMANDLOG RESET ${log}`));
        await client.pipeline([["SET", "a", TEXT], ["MSET", "b", TEXT, "c", 1], "GET a", "MGET a b"]);
        const entries = await client.pipeline(logs.map((log) => `COMMANDLOG GET -1 ${log}`));
        const others = await client.rawPipeline([
          "COMMANDLOG LEN large-reply",
          "COMMANDLOG LEN x",
          "COMMANDLOG GET x slow",
        ]);
        return [entries.map((log) => log.map((entry) => entry.slice(2, 4)).sort()), others];
      }),
    );
    expect(actual).toEqual(expected);
  });

  test("INFO commandstats counts as a standalone does", async () => {
    const commands = [
      ...["CONFIG RESETSTAT", "MSET a 1 b x c 3", "MGET a b c", "INCR a", "INCR b", "GET", "NOSUCH", "PING", "KEYS *"],
      ...["SUNIONSTORE u s t", "BLPOP x y 0.001", "CLIENT SETNAME me", "CLIENT SETNAME", "MSET a 1 b"],
      ...[
        "MULTI",
        "INCR a",
        "INCR b",
        "STRLEN c",
        "EXEC",
        "MULTI",
        "INCR b",
        "DECR b",
        "EXEC",
        "MULTI",
        "TYPE a",
        "DISCARD",
      ],
      ...["WATCH a", "INCR a", "MULTI", "TTL a", "EXEC", "CONFIG SET maxmemory 1", "SET a 1", "CONFIG SET maxmemory 0"],
    ];
    const [actual, expected] = await Promise.all(
      [pair.proxy, pair.reference].map(async (side) => {
        using client = await side.connect();
        await client.pipeline(commands);
        const stats = Object.entries(await side.call("INFO", "commandstats").then(parseInfo));
        return stats.map(([name, text]) => `${name} ${text.replace(/usec\w*=[\d.]+,|,slowlog.*/g, "")}`).sort();
      }),
    );
    expect(actual).toEqual(expected);
  });
});

test.if(FULL)("it follows the nodes' threshold, and has the slow reads of replicas", async () => {
  const args = ["--slowlog-log-slower-than", THRESHOLD_MS * 1000];
  await using servers = await startStandalone({ replicas: 1, args });
  await using proxy = await startProxy(servers, { read_write_splitting: 1 });
  using client = await proxy.connect();
  await client.call("SET", "long", TEXT);
  let reads = 0;
  await until(async () => {
    reads++;
    await client.call("LCS", "long", "long", "LEN");
    return (await servers.nodes[1].calls("lcs")) > 0;
  });
  expect(commandsOf(await client.call("SLOWLOG", "GET", -1)).filter((text) => text.startsWith("LCS"))).toHaveLength(
    reads,
  );
});

test.if(FULL)("a slow command is not lost when its node is too busy to be asked about it", async () => {
  const args = ["--slowlog-log-slower-than", THRESHOLD_MS * 1000, "--busy-reply-threshold", 1];
  await using servers = await startStandalone({ args });
  await using proxy = await startProxy(servers);
  using client = await proxy.connect();
  using direct = await servers.primary.connect();
  await client.call("SET", "long", TEXT);
  await client.call("LCS", "long", "long", "LEN");
  direct.send("EVAL", "while true do end", 0);
  await until(() => servers.primary.call("PING").then(() => false, Boolean));
  await client.call("SLOWLOG", "LEN");
  await servers.primary.call("SCRIPT", "KILL");
  await direct.read();
  expect(commandsOf(await client.call("SLOWLOG", "GET", -1))).toContain("LCS long long LEN");
});
