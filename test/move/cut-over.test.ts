import { describe, expect, test } from "bun:test";
import { DEPARTURE_KEY, SIGNAL_KEY } from "../../src/keyspace/reserved-keys.ts";
import { FULL } from "../support/differential.ts";
import { runCli, spawnCli, spawnProxy, startProxy } from "../support/proxy.ts";
import { holdRequest, startRelay } from "../support/relay.ts";
import { beginScan } from "../support/scans.ts";
import { startCluster, startStandalone } from "../support/servers.ts";
import { until } from "../support/until.ts";
import { cutOver, importing, isOnCluster, refusal, setUp, writeUntilStopped } from "./moving.ts";

describe.concurrent("slotless import --cut-over", () => {
  test("moves two proxies to a cluster and back under writes, with no error and no write lost or doubled", async () => {
    await using move = await setUp({ workers: 2 }, 2);
    const { source, cluster, proxies } = move;
    const check = writeUntilStopped(await Promise.all([0, 1, 0, 1].map((at) => move.connect({ db: 3 }, at))));
    const [publisher, subscriber] = [await move.connect({}, 0), await move.connect({}, 1)];
    await subscriber.call("SUBSCRIBE", "news");
    let sent = 0;
    let publishing = true;
    const published = (async () => {
      for (; publishing; await Bun.sleep(1)) expect(await publisher.call("PUBLISH", "news", sent++)).toBeNumber();
    })();

    await cutOver(source, cluster);
    expect(await Promise.all(proxies.map(isOnCluster))).toEqual([true, true]);
    await proxies[0].call("SET", "made-on-the-cluster", "1");
    await cutOver(cluster, source);
    expect(await Promise.all(proxies.map(isOnCluster))).toEqual([false, false]);

    await check();
    expect(await source.call("KEYS", "*")).toEqual(["made-on-the-cluster"]);
    publishing = false;
    await published;
    for (let at = 0; at < sent; at++) expect(await subscriber.read()).toEqual(["message", "news", String(at)]);
  });

  test.if(FULL)("clients keep what they had", async () => {
    await using move = await setUp();
    const [proxy] = move.proxies;
    const [writer, popper, mover, reader, queued, watcher, patterns, monitor] = await Promise.all(
      [{}, { db: 2 }, {}, {}, {}, {}, {}, {}].map((options) => move.connect(options)),
    );
    const tracked = await move.connect({ protocol: 3 });
    const sha = await writer.call("SCRIPT", "LOAD", "return redis.call('MGET', 'a', 'b')");
    await writer.call("FUNCTION", "LOAD", "#!lua name=own\nredis.register_function('f', function() return 7 end)");
    await writer.pipeline(["MSET a 1 b 2", "XADD stream 1-1 old entry", "CLIENT SETNAME writer"]);
    popper.send("BLPOP", "x", "y", 0);
    mover.send("BLMOVE", "from", "to", "LEFT", "LEFT", 50);
    reader.send("XREAD", "BLOCK", 0, "STREAMS", "stream", "$");
    await queued.pipeline(["MULTI", "INCR a", "SELECT 5", "SET c 3"]);
    await watcher.pipeline(["WATCH b", "MULTI", "INCR b"]);
    await patterns.call("PSUBSCRIBE", "news.*");
    await tracked.pipeline(["CLIENT TRACKING ON", "GET b"]);
    await until(async () => (await proxy.metric("blocked_clients")) === 3);
    await monitor.call("MONITOR");
    await writer.pipeline(Array.from({ length: 300 }, (_, at) => `SET scanned:${at} 1`));
    const finishScan = await beginScan(writer, "MATCH", "scanned:*", "COUNT", 50);
    const before = (await writer.info("commandstats")).cmdstat_mset;

    await cutOver(move.source, move.cluster);

    const scanned = await finishScan();
    expect(scanned.size).toBe(300);
    expect(await tracked.readPush()).toEqual(["invalidate", null]);
    expect(await tracked.call("GET", "b")).toBe("2");
    expect(await queued.call("EXEC")).toEqual([2, "OK", "OK"]);
    expect(await watcher.call("EXEC")).toBeNull();
    expect(await writer.pipeline([["EVALSHA", sha, 0], "FCALL f 0", "CLIENT GETNAME"])).toEqual([
      ["2", "2"],
      7,
      "writer",
    ]);
    await until(async () => (await proxy.metric("blocked_clients")) === 3);
    await writer.pipeline([
      "SET b 5",
      "RPUSH from job",
      "XADD stream 2-1 new entry",
      "PUBLISH news.1 hi",
      "SELECT 2",
      "RPUSH y job",
    ]);
    expect(await tracked.readPush()).toEqual(["invalidate", ["b"]]);
    expect(await popper.read()).toEqual(["y", "job"]);
    expect(await mover.read()).toBe("job");
    expect(await reader.read()).toEqual([["stream", [["2-1", ["new", "entry"]]]]]);
    expect(await patterns.read()).toEqual(["pmessage", "news.*", "news.1", "hi"]);
    await until(async () => (await monitor.read()).includes('"RPUSH" "y" "job"'), { interval: 0 });
    expect((await writer.info("commandstats")).cmdstat_mset).toBe(before);
    await until(async () => !(await move.source.call("CLIENT", "LIST")).includes("name=__slotless:proxy:"));
  });

  test.if(FULL)("a reset of the statistics still holds, and subscriptions leave the gauges", async () => {
    await using move = await setUp({ workers: 2 });
    const admin = await move.connect();
    // So many that some are the second worker's.
    const subscribers = await Promise.all(Array.from({ length: 16 }, () => move.connect()));
    for (const [at, client] of subscribers.entries()) await client.call("SUBSCRIBE", `channel:${at}`);
    const counts = (channels) => async () =>
      (await admin.call("INFO", "proxy")).includes(`,pubsub_channels=${channels},`);
    await until(counts(subscribers.length));
    await admin.pipeline(["ECHO before", "CONFIG RESETSTAT"]);

    await cutOver(move.source, move.cluster);

    expect((await admin.info("commandstats")).cmdstat_echo).toBeUndefined();
    await until(counts(subscribers.length));
    for (const client of subscribers) await client.call("UNSUBSCRIBE");
    await until(async () => !/,pubsub_channels=[^0]/.test(await admin.call("INFO", "proxy")));
  });

  test.if(FULL)(
    "refuses while a proxy lacks next_backend or a client writes directly, and goes on once that is cured",
    async () => {
      await using move = await setUp();
      const { source, cluster, proxies } = move;
      await using lacking = await startProxy(source);
      expect(await refusal(source, cluster)).toMatch(new RegExp(`process id ${lacking.pid} .*next_backend`));
      await expect(lacking.call("CONFIG", "SET", "next_backend", "nowhere")).rejects.toThrow(
        "next_backend must start with",
      );
      await lacking.call("CONFIG", "SET", "next_backend", cluster.url);

      using direct = await source.connect();
      await direct.call("SET", "direct", 1);
      expect(await refusal(source, cluster)).toContain(`127.0.0.1:${direct.socket.localPort} has sent SET`);
      direct.close();
      let writing = true;
      const oneByOne = (async () => {
        for (; writing; await Bun.sleep(100)) {
          using once = await source.connect();
          await once.call("INCR", "direct");
        }
      })();
      expect(await refusal(source, cluster)).toContain("has sent INCR");
      writing = false;
      await oneByOne;
      expect(await isOnCluster(proxies[0])).toBe(false);

      const last = await lacking.call("GET", "direct");
      await cutOver(source, cluster);
      expect(await Promise.all([isOnCluster(lacking), lacking.call("GET", "direct")])).toEqual([true, last]);
    },
  );

  test.if(FULL)("nothing serves or follows the abandoned source again", async () => {
    await using move = await setUp();
    const { source, cluster, proxies } = move;
    await using elsewhere = await startStandalone();
    await cutOver(source, cluster);
    await proxies[0].call("SET", "since", "the move");

    await using restarted = await startProxy(source, { next_backend: cluster.url });
    expect(await restarted.call("GET", "since")).toBe("the move");
    for (const parameters of [{}, { next_backend: elsewhere.url }]) {
      await using refusing = await spawnProxy(source, parameters);
      expect(await refusing.exited).toBe(1);
      expect(refusing.log).toContain("has moved this backend's data elsewhere");
    }
    for (const flags of [["--follow"], ["--replace", "--remove-extra"]]) {
      const again = await runCli(["import", source.url, "--backend", cluster.url, ...flags]);
      expect([again.status, again.stderr]).toEqual([1, expect.stringContaining("has been moved")]);
    }
    expect((await runCli(importing(source, cluster, "--cut-over"))).status).toBe(0);
    expect(await proxies[0].call("GET", "since")).toBe("the move");
  });

  test("nothing that a client or the source stores takes a proxy elsewhere", async () => {
    await using move = await setUp();
    const [proxy] = move.proxies;
    const forged = JSON.stringify({ id: "a", state: "left", to: [move.cluster.url], undoes: null });
    await proxy.call("SET", DEPARTURE_KEY, forged);
    expect(await move.source.call("EXISTS", DEPARTURE_KEY)).toBe(0);
    await move.source.call("SET", DEPARTURE_KEY, forged);
    await proxy.logged("next_backend is not where it went");
    expect(await isOnCluster(proxy)).toBe(false);
  });

  test.if(FULL)("a stopped import may overwrite its own copy, but not once clients have written there", async () => {
    await using source = await startStandalone();
    await using cluster = await startCluster();
    await using proxy = await startProxy(cluster);
    const follow = async () => {
      await using program = spawnCli(importing(source, cluster));
      await until(() => !program.running || program.log.includes("Caught up"));
      return program.log;
    };
    await source.call("MSET", "kept", 1, "deleted", 1);
    await follow();
    await source.call("DEL", "deleted");
    await source.call("INCR", "kept");
    await follow();
    expect(await Promise.all([proxy.call("MGET", "kept", "deleted"), proxy.call("DBSIZE")])).toEqual([["2", null], 1]);

    await proxy.call("SET", "own", 1);
    await proxy.logged("no longer a mere copy");
    expect(await follow()).toContain("only the backend has");
  });

  for (const [moment, text, ends] of [
    ["before it decides", '"left"', false],
    ["after it has decided", "DEL", true],
  ]) {
    test.if(FULL)(`all proxies end on one side when the import is killed ${moment}`, async () => {
      await using source = await startStandalone();
      await using target = await startStandalone();
      await using relay = await startRelay(ends ? target : source);
      await using first = await startProxy(source, { next_backend: target.url });
      await using second = await startProxy(source, { next_backend: target.url });
      using one = await first.connect();
      using other = await second.connect();
      const check = writeUntilStopped([one, other]);
      const held = holdRequest([relay], ends ? `${text}\r\n$${SIGNAL_KEY.length}\r\n${SIGNAL_KEY}` : text);
      await using program = spawnCli(importing(ends ? source : relay, ends ? relay : target, "--cut-over"));
      await held.reached;
      await program.kill();
      relay.cut();
      for (const proxy of [first, second]) await proxy.logged(ends ? "switched to the other" : "was called off");
      await check();
      using data = await (ends ? target : source).connect();
      expect(await data.call("GET", "all")).toBe(await one.call("GET", "all"));
    });
  }

  test.if(FULL)(
    "a proxy that is frozen or cut off at the decision follows afterwards, and writes nothing to the source",
    async () => {
      await using source = await startStandalone();
      await using cluster = await startCluster();
      await using importsWay = await startRelay(source);
      await using proxysWay = await startRelay(source);
      await using frozen = await startProxy(source, { next_backend: cluster.url });
      await using cutOff = await startProxy(proxysWay, { next_backend: cluster.url });
      using client = await frozen.connect();
      using subscriber = await frozen.connect();
      await subscriber.call("SUBSCRIBE", "news");
      await client.call("SET", "count", 1);
      proxysWay.refusing = true;
      proxysWay.cut();

      const held = holdRequest([importsWay], '"left"');
      await using program = spawnCli(importing(importsWay, cluster, "--cut-over"));
      await held.reached;
      await frozen.freeze();
      held.release();
      expect(await program.exited).toBe(0);
      expect(program.log).toContain(`process id ${frozen.pid}`);

      const counted = client.call("INCR", "count");
      frozen.signal("SIGCONT");
      expect(await counted).toBe(2);
      // It may have missed a message meanwhile.
      await subscriber.closed;
      proxysWay.refusing = false;
      expect(await until(() => cutOff.call("INCR", "count").catch(() => false))).toBe(3);
      expect(await source.call("GET", "count")).toBe("1");
    },
  );
});
