// The promise, from outside: whatever clients of several proxies see, one standalone could have shown them.
// With PROMISE_CONTROL=1 the proxies stand before a standalone, where a failure is a fault of the test.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { ReplyError } from "../support/connection.ts";
import { backends, FULL } from "../support/differential.ts";
import { startProxy } from "../support/proxy.ts";
import { holdRequest, relayCluster, startRelay } from "../support/relay.ts";
import { startCluster, startStandalone } from "../support/servers.ts";
import { until } from "../support/until.ts";

const CONTROL = process.env.PROMISE_CONTROL === "1";
/** A rival that rightly waits at a gate gives no sign, so a held command goes on after this long. No result depends on it. */
const HEAD_START_MS = 15;

/** `$a` and `$b` stand for keys on two shards, and `$c` for one on the third. */
const STRINGS = { setup: "SET $a 1; SET $b 2", read: "GET $", write: "APPEND $ 0" };
const ABSENT = { ...STRINGS, setup: "PING", write: "SETNX $ 7" };
const ONLY_A = { ...STRINGS, setup: "SET $a 1" };
const DELETED = { ...STRINGS, write: "DEL $" };
const LISTS = { setup: "RPUSH $a 1 2; RPUSH $b 3", read: "LRANGE $ 0 -1", write: "RPUSH $ 9" };
const SETS = { setup: "SADD $a 1 2; SADD $b 2 3", read: "SMEMBERS $", write: "SADD $ #" };
const SORTED = { setup: "ZADD $a 1 x 2 y; ZADD $b 3 y", read: "ZRANGE $ 0 -1 WITHSCORES", write: "ZINCRBY $ # y" };
const LATE_LIST = { ...LISTS, setup: "RPUSH $b 3", write: "LPUSH $ #" };
const LATE_SORTED = { ...SORTED, setup: "ZADD $b 3 y" };
const TRANSFER = "MULTI; DECRBY $a 10; INCRBY $b 10; EXEC";

const FAMILIES = [
  [TRANSFER, STRINGS],
  ["MULTI; GET $a; GET $b; EXEC", STRINGS],
  ["MULTI; SUNIONSTORE $a $a $b; DEL $b; EXEC", SETS],
  ["MSET $a 5 $b 6", STRINGS],
  ["MSETNX $a 5 $b 6", ABSENT],
  ["MSETEX 2 $a 5 $b 6 NX EX 1000", ABSENT],
  ["DEL $a $b", STRINGS],
  ["UNLINK $a $b", STRINGS],
  ["MGET $a $b", STRINGS],
  ["EXISTS $a $b $b", DELETED],
  ["SUNION $a $b", SETS],
  ["SINTERSTORE $a $a $b", { ...SETS, write: "SADD $ 7" }],
  ["ZINTER 2 $a $b WITHSCORES", SORTED],
  ["ZUNIONSTORE $a 2 $a $b", SORTED],
  ["ZRANGESTORE $b $a 0 -1", SORTED],
  ["BITOP XOR $a $a $b", STRINGS],
  ["SORT $a DESC STORE $b", LISTS],
  ["RENAME $a $b", STRINGS],
  ["RENAMENX $a $b", ONLY_A],
  ["COPY $a $b REPLACE", STRINGS],
  ["MOVE $a 1", { ...STRINGS, rival: "GET $a; APPEND $a 0; SELECT 1; GET $a; APPEND $a 7; GET $a; SELECT 0" }],
  ["LMOVE $a $b RIGHT RIGHT", LISTS],
  ["BLMOVE $a $b RIGHT RIGHT 5", LISTS],
  ["RPOPLPUSH $a $b", LISTS],
  ["SMOVE $a $b 1", SETS],
  ["LMPOP 2 $a $b LEFT", LATE_LIST],
  ["BLPOP $a $b 5", LATE_LIST],
  ["ZMPOP 2 $a $b MIN", LATE_SORTED],
  ["BZPOPMIN $a $b 5", LATE_SORTED],
];

let cases = 0;

/** Names that no other case uses, and `fill`, which turns a text into commands on them. */
function freshKeys() {
  const mark = `case${cases++}.`;
  return { mark, fill: (text) => text.replaceAll(/\$([abc])/g, `{$1}${mark}`).split("; ") };
}

const show = (value) => JSON.stringify(value, (_, item) => (item instanceof ReplyError ? `-${item.message}` : item));
const onKey = (text, key) => text.replace("$", `$${key}`).replace("#", key === "a" ? "7" : "8");
const readBoth = ({ read }) => `${onKey(read, "a")}; ${onKey(read, "b")}`;

async function oneByOne(connection, commands) {
  const replies = [];
  for (const command of commands) replies.push(...(await connection.pipeline([command])));
  return replies;
}

/** Calls `work` until `others` has settled, and once more. */
async function during(others, work) {
  let over = false;
  const ended = others.finally(() => (over = true));
  while (!over) await work();
  await ended;
  await work();
}

async function repeat(count, work) {
  for (let turn = 0; turn < count; turn++) await work(turn);
}

describe.each(backends.filter(({ cluster }) => cluster))("on $name", ({ server, name: backend, major }) => {
  const parts = new AsyncDisposableStack();
  let cluster, relays, proxies, oracle, first, second;

  beforeAll(async () => {
    cluster = parts.use(await (CONTROL ? startStandalone : startCluster)({ server }));
    relays = CONTROL ? [parts.use(await startRelay(cluster))] : parts.use(await relayCluster(cluster));
    proxies = await Promise.all([1, 2].map(async (workers) => parts.use(await startProxy(relays[0], { workers }))));
    oracle = parts.use(await parts.use(await startStandalone({ server })).connect());
    first = parts.use(await proxies[0].connect());
    second = parts.use(await proxies[1].connect());
  });
  afterAll(() => parts.disposeAsync());

  /** What a standalone gives with the command at each place among the rival's. */
  async function serialOutcomes(command, data, rival) {
    const outcomes = [];
    const steps = rival.split("; ");
    for (let place = 0; place <= steps.length; place++) {
      const { fill, mark } = freshKeys();
      const selected = steps.slice(0, place).findLast((step) => step.startsWith("SELECT")) ?? "SELECT 0";
      const [, before, , own, , after, final] = await Promise.all(
        [
          [data.setup],
          steps.slice(0, place),
          ["SELECT 0"],
          [command],
          [selected],
          steps.slice(place),
          [readBoth(data)],
        ].map((texts) => oracle.pipeline(texts.flatMap(fill))),
      );
      outcomes.push(show({ own, rival: [...before, ...after], final }).replaceAll(mark, ""));
    }
    return outcomes;
  }

  describe("stopped at each step while one-key commands come through another proxy", () => {
    const known = FAMILIES.filter(
      ([command]) => !command.startsWith("MSETEX") || (major >= 8 && /^Redis/.test(backend)),
    );

    test.each(known)("%s takes effect at one instant", async (command, data) => {
      for (const keys of data.rival ? ["ab"] : ["ab", "ba"]) {
        const rival =
          data.rival ?? [data.read, data.write].flatMap((text) => [...keys].map((key) => onKey(text, key))).join("; ");
        const allowed = await serialOutcomes(command, data, rival);
        for (let step = 0, stopped = true; stopped; step++) {
          const { fill, mark } = freshKeys();
          await first.pipeline(fill(data.setup));
          using hold = holdRequest(relays, mark, step);
          const own = first.pipeline(fill(command));
          stopped = await Promise.race([hold.reached, own.then(() => false)]);
          if (!stopped) hold.release();
          const rivals = oneByOne(second, fill(rival));
          await Promise.race([rivals, Bun.sleep(HEAD_START_MS)]);
          hold.release();
          const seen = { own: await own, rival: await rivals, final: await first.pipeline(fill(readBoth(data))) };
          expect(allowed, `at step ${step}, against ${rival}`).toContain(show(seen).replaceAll(mark, ""));
        }
      }
    });
  });

  describe("under load through two proxies", () => {
    test("a set that is merged into another and deleted loses no member", async () => {
      const { fill } = freshKeys();
      const adding = repeat(300, (member) => second.pipeline(fill(`SADD $b ${member}`)));
      await during(adding, () => first.pipeline(fill("MULTI; SUNIONSTORE $a $a $b; DEL $b; EXEC")));
      expect(await first.pipeline(fill("SCARD $a"))).toEqual([300]);
    });

    test.if(FULL)("two workers that claim a list with RENAMENX get each event once", async () => {
      const { fill } = freshKeys();
      using producer = await proxies[0].connect();
      const claimed = [];
      const claim = async (worker) => {
        const [, , , , [events]] = await worker.pipeline(fill("RENAMENX $a $b; MULTI; LRANGE $b 0 -1; DEL $b; EXEC"));
        claimed.push(...events.map(Number));
      };
      const pushing = repeat(600, (event) => producer.pipeline(fill(`RPUSH $a ${event}`)));
      await Promise.all([first, second].map((worker) => during(pushing, () => claim(worker))));
      await claim(first);
      expect(claimed.sort((one, other) => one - other)).toEqual(Array.from({ length: 600 }, (_, event) => event));
    });

    test("MGET never sees a transfer half done", async () => {
      const { fill } = freshKeys();
      const totals = new Set();
      await during(
        repeat(200, () => first.pipeline(fill(TRANSFER))),
        async () => {
          const [[a, b]] = await second.pipeline(fill("MGET $a $b"));
          totals.add(Number(a) + Number(b));
        },
      );
      expect([...totals]).toEqual([0]);
    });

    test.if(FULL)("concurrent MSETs never stay mixed", async () => {
      const { fill } = freshKeys();
      await repeat(200, async () => {
        await Promise.all([first.pipeline(fill("MSET $a 1 $b 1 $c 1")), second.pipeline(fill("MSET $c 2 $b 2 $a 2"))]);
        const [values] = await first.pipeline(fill("MGET $a $b $c"));
        expect(values).toEqual(Array(3).fill(values[0]));
      });
    });

    test("WATCH loops over two slots lose no update, in RESP3 and another database", async () => {
      const { fill } = freshKeys();
      const count = async (proxy) => {
        using client = await proxy.connect({ protocol: 3, db: 5 });
        const attempt = async () => {
          const [watching, [a, b]] = await client.pipeline(fill("WATCH $a $b; MGET $a $b"));
          expect([watching, a]).toEqual(["OK", b]);
          return (await client.pipeline(fill(`MULTI; SET $a ${+a + 1}; SET $b ${+b + 1}; EXEC`))).at(-1);
        };
        await repeat(25, async () => expect(await until(attempt, { interval: 0 })).toEqual(["OK", "OK"]));
      };
      await Promise.all(proxies.map(count));
      expect((await first.pipeline(fill("SELECT 5; MGET $a $b; SELECT 0")))[1]).toEqual(["50", "50"]);
    });
  });

  test.each(["a", "b", "c"])("WATCH over two slots aborts as a standalone does when key %s changes", async (key) => {
    const { fill } = freshKeys();
    const play = async (client, other) => [
      await client.pipeline(fill("WATCH $a $b")),
      await other.pipeline(fill(`SET $${key} 1`)),
      await client.pipeline(fill("MULTI; INCR $a; INCR $c; EXEC; MGET $a $b $c")),
    ];
    expect(await play(first, second)).toEqual(await play(oracle, oracle));
  });

  test("a full shard aborts a whole transaction, while deleting and popping go on", async () => {
    const { fill } = freshKeys();
    await first.pipeline(fill("MSET $a 100 $b 100; RPUSH $b:list 1 2"));
    const full = cluster.primaries[0];
    await full.call("CONFIG", "SET", "maxmemory", 1);
    try {
      const replies = await first.pipeline(fill(TRANSFER));
      expect(await second.pipeline(fill("MGET $a $b"))).toEqual([["100", "100"]]);
      expect(replies.at(-1)).toBeInstanceOf(ReplyError);
      expect(show(replies)).toContain("OOM");
      const [list] = fill("$b:list");
      const freeing = fill("LMPOP 2 $a:list $b:list LEFT; BLPOP $a:list $b:list 5; DEL $a $b");
      expect(await oneByOne(first, freeing)).toEqual([[list, ["1"]], [list, "2"], 2]);
    } finally {
      await full.call("CONFIG", "SET", "maxmemory", 0);
    }
  });

  describe("a proxy that is stopped at some step leaves nothing half done", () => {
    /** Each frozen step costs the others up to three seconds, so only the full run tries them all. */
    test.each([
      ["killed", TRANSFER, STRINGS, 1],
      ["killed", "LMOVE $a $b RIGHT RIGHT", LISTS, 1],
      ["frozen", TRANSFER, STRINGS, FULL ? 1 : 3],
    ])("%s in %s", async (fate, command, data, stride) => {
      const sample = freshKeys().fill;
      const states = [];
      for (const text of [data.setup, command]) {
        await oracle.pipeline(sample(text));
        states.push(await oracle.pipeline(sample(readBoth(data))));
      }
      // Recovery may take the keys from before to after between two reads, but never back.
      const stateOf = async (fill) => {
        const seen = [];
        for (const read of fill(`${readBoth(data)}; ${readBoth(data)}`)) {
          const answer = () =>
            second.pipeline([read]).then((replies) => !(replies[0] instanceof ReplyError) && replies);
          const [value] = await until(answer);
          seen.push(states.findIndex((state) => Bun.deepEquals(state[seen.length % 2], value)));
        }
        expect(seen.join(""), "0 is a key as before, and 1 as after").toMatch(/^0*1*$/);
        return seen.at(-1) ? "after" : "before";
      };

      for (let step = stride > 1 && !CONTROL ? 1 : 0, stopped = true; stopped; step += stride) {
        const { fill, mark } = freshKeys();
        await using doomed = await startProxy(relays[0]);
        using client = await doomed.connect();
        await client.pipeline(fill(data.setup));
        using hold = holdRequest(relays, mark, step);
        const own = client.pipeline(fill(command)).catch(() => []);
        stopped = await Promise.race([hold.reached, own.then(() => false)]);
        await (fate === "killed" ? doomed.kill() : doomed.freeze());
        // What a frozen proxy has sent still arrives, but only after the others have looked.
        if (!stopped) hold.release();
        const meanwhile = await stateOf(fill);
        hold.release();
        if (fate === "frozen") doomed.signal("SIGCONT");
        const reply = (await own).at(-1);
        const wasDone = meanwhile === "after" || (reply !== undefined && !(reply instanceof ReplyError));
        const allowed = ["before", "after"].slice(wasDone ? 1 : 0, /not run$/.test(reply?.message) ? 1 : 2);
        expect(allowed, `after step ${step}, answered with ${show(reply)}`).toContain(await stateOf(fill));
      }
    });
  });
});

test.skipIf(CONTROL)("with the first of six shards frozen, work between two healthy ones goes on", async () => {
  await using cluster = await startCluster({ shards: 6, args: ["--cluster-require-full-coverage", "no"] });
  await using proxy = await startProxy(cluster, { backend_timeout: 1000 });
  await using other = await startProxy(cluster, { backend_timeout: 1000 });
  using client = await proxy.connect();
  expect([await cluster.primaryOf("d"), await cluster.primaryOf("b")]).not.toContain(cluster.primaries[0]);
  await client.call("RPUSH", "d", "x", "y");
  await other.call("EXISTS", "d", "b");
  cluster.primaries[0].freeze();
  try {
    const replies = await oneByOne(client, ["LMOVE d b LEFT LEFT", "RENAME d {b}rest", "MSET {d}1 1 {b}1 2"]);
    expect(replies).toEqual(["x", "OK", "OK"]);
    expect(await other.call("MGET", "{d}1", "{b}1")).toEqual(["1", "2"]);
  } finally {
    cluster.primaries[0].thaw();
  }
});
