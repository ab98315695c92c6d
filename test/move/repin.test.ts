import { describe, expect, test } from "bun:test";
import { FULL } from "../support/differential.ts";
import { hangUp, writeConfig } from "../support/operator.ts";
import { flags, runCli, spawnCli, startProxy } from "../support/proxy.ts";
import { holdRequest, relayCluster } from "../support/relay.ts";
import { recordOf, runAll, storedNames } from "../support/sample-keys.ts";
import { beginScan } from "../support/scans.ts";
import { startCluster } from "../support/servers.ts";
import { until } from "../support/until.ts";

const PIN = { pin: "q:" };
const UNFINISHED = "'slotless migrate' must run to its end";
const WAITING = "commands wait for the keys";

const migrating = (cluster, pins) => ["migrate", ...flags({ backend: cluster.url, ...pins })];

async function migrate(cluster, pins) {
  const { status, log } = await runCli(migrating(cluster, pins));
  expect(status, log).toBe(0);
  expect(log).not.toContain("Not seen to switch");
}

async function setUp(...parameters) {
  const cleanup = new AsyncDisposableStack();
  const cluster = cleanup.use(await startCluster());
  const relays = cleanup.use(await relayCluster(cluster));
  const proxies = (await Promise.all(parameters.map((own) => startProxy(cluster, own)))).map((one) => cleanup.use(one));
  const connect = async (at = 0, options = {}) => cleanup.use(await proxies[at].connect(options));
  return { cluster, relays, proxies, connect, [Symbol.asyncDispose]: () => cleanup.disposeAsync() };
}

/** It builds its second key's name. */
const SCRIPT = "redis.call('INCR', KEYS[1]) return redis.call('INCR', ARGV[1] .. ':scripted')";

/** Each reply shows a write that was lost or doubled. A refusal is tried again if `mayRefuse`, and fails otherwise. */
async function startTraffic({ connect }, mayRefuse = false) {
  let stopped = false;
  let refusals = 0;
  const repeat = async (at, commandsFor, check, goesOn = () => !stopped) => {
    const client = await connect(at);
    // On a busy machine a worker listens before it has joined every shard.
    await until(() => client.call("DEL", "a", "b", "c").then(String, () => false));
    let done = 0;
    while (goesOn(done)) {
      const replies = await client.pipeline(commandsFor(done + 1));
      if (mayRefuse && replies.some((reply) => String(reply).includes(UNFINISHED))) refusals++;
      else check(replies.at(-1), ++done);
      await Bun.sleep(2);
    }
    return done;
  };
  const counts = (reply, n) => expect(reply).toBe(n);
  const shared = [0, 1].map((at) =>
    repeat(
      at,
      () => ["INCR q:a:shared"],
      (reply) => expect(reply).toBeNumber(),
    ),
  );
  let pushed = Number.POSITIVE_INFINITY;
  const pushing = repeat(
    0,
    (n) => [`RPUSH q:b:jobs ${n}`],
    (reply) => expect(reply).toBeNumber(),
  );
  const popping = repeat(
    1,
    () => ["BLPOP q:b:jobs q:c:empty 0"],
    (reply, n) => {
      if (reply[1] === "end") pushed = n - 1;
      else expect(reply).toEqual(["q:b:jobs", String(n)]);
    },
    (done) => done < pushed,
  );
  const others = [
    repeat(0, () => ["INCR plain"], counts),
    repeat(
      1,
      () => ["MULTI", "INCR q:a:left", "INCR right", "INCR q:b:third", "EXEC"],
      (reply, n) => expect(reply).toEqual([n, n, n]),
    ),
    repeat(0, () => [["EVAL", SCRIPT, 1, "declared", "q:c"]], counts),
  ];
  const all = Promise.all([...shared, pushing, ...others]);
  for (const each of [all, popping]) each.catch(() => {});
  const client = await connect();
  const progress = async () => (await client.call("MGET", "q:a:shared", "q:a:left", "q:c:scripted")).map(Number);
  return {
    refusals: () => refusals,
    async goesOn() {
      const before = await progress();
      await Promise.race([all, until(async () => (await progress()).every((n, at) => n > before[at] + 5))]);
    },
    async stop() {
      stopped = true;
      const [first, second, pushes, , transactions, scripts] = await all;
      await client.call("RPUSH", "q:b:jobs", "end");
      expect(await popping).toBe(pushes + 1);
      expect(await progress()).toEqual([first + second, transactions, scripts]);
      expect(await client.call("MGET", "right", "declared")).toEqual([transactions, scripts].map(String));
    },
  };
}

describe.concurrent("slotless migrate under running proxies", () => {
  test("adds and removes a pin and a pin_each under writes, with no error and no write lost or doubled", async () => {
    await using running = await setUp({ workers: 2 }, {});
    const { cluster, proxies, connect } = running;
    const traffic = await startTraffic(running);
    const [publisher, subscriber] = [await connect(0), await connect(1)];
    await subscriber.call("SUBSCRIBE", "q:a:news");
    let sent = 0;
    let publishing = true;
    const published = (async () => {
      for (; publishing; await Bun.sleep(2)) expect(await publisher.call("PUBLISH", "q:a:news", sent++)).toBe(1);
    })();

    await traffic.goesOn();
    for (const [pins, slots] of [
      [PIN, 1],
      [{}, 0],
      [{ pin_each: "q:" }, 3],
      [{}, 0],
    ]) {
      await migrate(cluster, pins);
      await traffic.goesOn();
      const names = (await storedNames(cluster)).filter((name) => name.includes("q:"));
      const tags = new Set(names.map((name) => /^__slotless:p0\{\w+\}/.exec(name)?.[0]));
      expect([tags.has(undefined), tags.size]).toEqual([slots === 0, slots || 1]);
    }
    await traffic.stop();
    publishing = false;
    await published;
    for (let at = 0; at < sent; at++) expect(await subscriber.read()).toEqual(["message", "q:a:news", String(at)]);
    for (const { log } of proxies) expect(log).not.toContain('"level":"error"');
  });

  for (const [moment, text] of [
    ["with keys under both names", /UNLINK\r\n\$\d+\r\nq:/],
    ["before its hold", '"until":"migrated"'],
    ["after its last record", '"phase":"switch"'],
  ]) {
    test.if(FULL)(`no write is lost or doubled when it is killed ${moment}`, async () => {
      await using running = await setUp({}, {});
      const { cluster, proxies, relays } = running;
      const traffic = await startTraffic(running, text instanceof RegExp);
      await traffic.goesOn();
      const held = holdRequest(relays, text);
      await using killed = spawnCli(migrating(cluster, PIN));
      await held.reached;
      await killed.kill();
      if (text instanceof RegExp) {
        for (const proxy of proxies) await expect(proxy.call("GET", "q:a:left")).rejects.toThrow(UNFINISHED);
        expect(await proxies[0].call("GET", "plain")).toBeString();
        await until(() => traffic.refusals() > 0);
      } else await traffic.goesOn();

      await migrate(cluster, PIN);
      await traffic.goesOn();
      await traffic.stop();
      expect((await storedNames(cluster)).filter((name) => name.startsWith("q:"))).toEqual([]);
    });
  }

  test.if(FULL)("only what could use a moving key waits, and clients keep what they had", async () => {
    await using running = await setUp({});
    const { cluster, relays, connect } = running;
    const [proxy] = running.proxies;
    await Promise.all(cluster.primaries.map((node) => node.call("CONFIG", "SET", "notify-keyspace-events", "KA")));
    const [client, popper, impatient, queued, notified] = await Promise.all([0, 0, 0, 0, 0].map((at) => connect(at)));
    const keys = Array.from({ length: 300 }, (_, at) => `q:${at}`);
    await runAll(client, [...keys.map((key) => ["SET", key, 1]), ["EVAL", SCRIPT, 1, "declared", "other"]]);
    const finishScan = await beginScan(client, "MATCH", "q:[0-9]*", "COUNT", 150);
    popper.send("BLPOP", "q:list", 0);
    const id = await impatient.call("CLIENT", "ID");
    impatient.send("BLPOP", "q:list", 0);
    await queued.pipeline(["MULTI", "INCR plain", "INCR q:1"]);
    await notified.call("PSUBSCRIBE", "__keyspace@0__:q:*");
    await until(async () => (await proxy.metric("blocked_clients")) === 2);

    const held = holdRequest(relays, '"migrated":true');
    const migrated = migrate(cluster, PIN);
    await held.reached;
    let answered = 0;
    const waiting = [
      proxy.call("GET", "q:2"),
      proxy.call("KEYS", "q:299"),
      proxy.call("EVAL", SCRIPT, 1, "declared", "q:c"),
      proxy.call("SORT", "nothing", "BY", "q:*"),
      queued.call("EXEC"),
    ].map((reply) => reply.finally(() => answered++));
    expect(await client.pipeline(["SET other 1", ["EVAL", SCRIPT, 1, "declared", "other"]])).toEqual(["OK", 2]);
    expect(await client.call("CLIENT", "UNBLOCK", id)).toBe(1);
    expect(answered).toBe(0);
    held.release();
    await migrated;

    expect(await Promise.all(waiting)).toEqual(["1", ["q:299"], 1, [], [1, 2]]);
    await client.call("RPUSH", "q:list", "job");
    expect(await Promise.all([popper.read(), impatient.read()])).toEqual(
      expect.arrayContaining([null, ["q:list", "job"]]),
    );
    const scanned = await finishScan();
    expect(scanned.size).toBe(keys.length);
    await notified.closed;
    // It has seen no key go.
    const events = [];
    await until(
      () =>
        notified.read().then(
          ([, , , event]) => void events.push(event),
          () => true,
        ),
      { interval: 0 },
    );
    expect(events).not.toContain("del");
  });

  test.if(FULL)(
    "a proxy asks for the pins in its configuration, and the former ones never come back by a restart",
    async () => {
      await using cluster = await startCluster();
      const config = await writeConfig(cluster, "");
      await using proxy = await startProxy(cluster, { config });
      await migrate(cluster, PIN);
      await proxy.logged("which the configuration must get too");
      expect(await proxy.call("CONFIG", "GET", "pin")).toEqual(["pin", "q:"]);
      await expect(startProxy(cluster)).rejects.toThrow("give this proxy the recorded pins");

      await proxy.call("SET", "q:1", "v");
      expect(await hangUp(proxy)).toContain("the configuration must get the pins in force");
      await Bun.write(config, 'pin = ["q:"]');
      expect(await hangUp(proxy)).not.toContain('"level":"warn"');
      expect(await proxy.call("GET", "q:1")).toBe("v");
      await proxy.stop();
      await expect(startProxy(cluster)).rejects.toThrow("would hide 1 key");
    },
  );

  test.if(FULL)("moves nothing while a proxy is frozen, and fails no command of the others", async () => {
    await using running = await setUp({}, {});
    const { cluster, proxies } = running;
    await proxies[0].call("SET", "q:1", "v");
    const record = await recordOf(cluster);
    await proxies[1].freeze();
    const { status, stderr } = await runCli(migrating(cluster, PIN));
    proxies[1].signal("SIGCONT");
    expect([status, stderr]).toEqual([1, expect.stringContaining(`process id ${proxies[1].pid}`)]);
    expect([await recordOf(cluster), await proxies[0].call("GET", "q:1")]).toEqual([record, "v"]);
    expect(proxies[0].log).not.toContain(WAITING);
  });
});
