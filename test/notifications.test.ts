import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import fc from "fast-check";
import { inUserForm } from "../src/commands/pubsub/notifications.ts";
import { Subscription } from "../src/commands/pubsub/subscription.ts";
import { compileGlob } from "../src/keyspace/glob.ts";
import { Mapping } from "../src/keyspace/mapping.ts";
import { bulk } from "../src/resp/replies.ts";
import { backends, startPair } from "./support/differential.ts";
import { subscriber } from "./support/subscribers.ts";
import { until } from "./support/until.ts";

const CHANNELS = [0, 3, 4].flatMap((db) => [
  `__keyspace@${db}__:a`,
  `__keyspace@${db}__:pinned:x`,
  `__keyevent@${db}__:set`,
]);
const PATTERNS = [
  "*",
  "__key*__:*",
  "__keyspace@3__:foo*",
  "__keyspace@0__:*",
  "__keyspace@*__:[ab]",
  "__keyevent@3__:*",
];
const MORE_PATTERNS = ["*3__:*", "*:del", "__keyspace@0__:pinned:*", "?_keyspace@[34]__:*x", "__keyevent@*__:set"];
const KEYS = ["a", "b", "c", "foo1", "pinned:x", "__slotless:mine", "\xff\r\n"];

describe.each(backends)("$name", (backend) => {
  let pair;
  beforeAll(async () => {
    pair = await startPair(backend, backend.cluster ? { pin: ["pinned:"], pin_database: [4] } : {});
    for (const side of [pair.proxy, pair.reference]) await side.call("CONFIG", "SET", "notify-keyspace-events", "KEA");
  });
  afterAll(() => pair.stop());

  const subscriptions = [
    ["SUBSCRIBE", ...CHANNELS],
    ["PSUBSCRIBE", ...PATTERNS, ...MORE_PATTERNS],
  ];

  /** Expects the proxy to deliver what a standalone does, in any order between shards. */
  async function sameMessages(act, protocol = 2) {
    using actual = await subscriber(pair.proxy, subscriptions, { protocol });
    using expected = await subscriber(pair.reference, subscriptions, { protocol });
    expect(await act(pair.proxy)).toEqual(await act(pair.reference));
    await expected.send();
    await actual.received(expected.messages.length);
    // Unsubscribing lets every message through that is still on its way.
    for (const client of [actual, expected]) await client.send("UNSUBSCRIBE", "PUNSUBSCRIBE");
    expect(actual.messages.map(String).sort()).toEqual(expected.messages.map(String).sort());
    return expected.messages;
  }

  test.each([2, 3])(
    "every shard's events arrive once, under the user's database and key, in RESP%d",
    async (protocol) => {
      const messages = await sameMessages(async (side) => {
        for (const db of [0, 3, 4, 13]) {
          using client = await side.connect({ db });
          await client.pipeline(
            KEYS.flatMap((key) => [
              ["SET", key, 1],
              ["DEL", key],
            ]),
          );
        }
      }, protocol);
      expect(messages.length).toBeGreaterThan(300);
    },
  );

  test("a client's or a script's PUBLISH on a notification's channel arrives once, and counts only clients", () =>
    sameMessages(async (side) => {
      const counts = [];
      for (const channel of CHANNELS) counts.push(await side.call("PUBLISH", channel, "__slotless:d3:"));
      for (const channel of CHANNELS) await side.call("EVAL", "redis.call('PUBLISH', ARGV[1], 'set')", 1, "a", channel);
      return counts;
    }));

  test("the proxy's own subscriptions are in no count", async () => {
    const [actual, expected] = await Promise.all(
      [pair.proxy, pair.reference].map(async (side) => {
        using client = await subscriber(side, [
          "SUBSCRIBE __keyevent@3__:del __keyspace@3__:a",
          "PSUBSCRIBE __keyevent@3__:* __keyevent@0__:* __keyspace@3__:f*",
        ]);
        const counts = [
          (await side.call("PUBSUB", "CHANNELS")).sort(),
          await side.call("PUBSUB", "NUMPAT"),
          await side.call("PUBSUB", "NUMSUB", "__keyevent@0__:del", "__keyevent@3__:del", "__keyspace@3__:a"),
          await side.call("PUBLISH", "__keyevent@0__:del", "x"),
        ];
        await client.send("UNSUBSCRIBE", "PUNSUBSCRIBE");
        return counts;
      }),
    );
    expect(actual).toEqual(expected);
  });

  test("an expiry is reported", async () => {
    using client = await subscriber(pair.proxy, ["SUBSCRIBE __keyevent@5__:expired"]);
    for (const db of [0, 5]) {
      using writer = await pair.proxy.connect({ db });
      await writer.pipeline(["a", "b", "c"].map((key) => `SET ${key}${db} 1 PX 1`));
    }
    expect((await client.received(3)).map((message) => message[2]).sort()).toEqual(["a5", "b5", "c5"]);
  });

  test("nothing is reported of reserved keys", async () => {
    using client = await subscriber(pair.proxy, ["PSUBSCRIBE *"]);
    using writer = await pair.proxy.connect({ db: 7 });
    await writer.pipeline(["SADD a 1", "SADD b 2", "SUNIONSTORE c a b", "RPUSH x 1", "LMOVE x y LEFT LEFT"]);
    await until(() => client.messages.some((message) => message[2] === "__keyspace@7__:y"));
    await client.send("PUNSUBSCRIBE");
    const keys = client.messages.filter((message) => message[2].startsWith("__keyevent")).map((message) => message[3]);
    expect([...new Set(keys)].sort()).toEqual(["a", "b", "c", "x", "y"]);
  });
});

test("any pattern gets a notification once if it matches the user's form, and otherwise never", () => {
  const mappings = [false, true].map(
    (native) => new Mapping({ databases: 16, native, cluster: true, pins: ["a:"], pinnedDatabases: [12] }),
  );
  const event = fc.record({
    space: fc.constantFrom("keyspace", "keyevent"),
    database: fc.constantFrom(0, 1, 12, 13),
    key: fc.constantFrom("", "a", "a:b", "b:1__:a", "__slotless:d1"),
  });
  const edits = fc.array(fc.tuple(fc.nat(24), fc.nat(6), fc.constantFrom("*", "?", "[0-3]", "[^x]", "\\_", "", "a")), {
    maxLength: 4,
  });
  const channelOf = ({ space, database, key }) => `__${space}@${database}__:${space === "keyspace" ? key : "set"}`;
  let matched = 0;
  const property = fc.property(
    fc.constantFrom(...mappings),
    event,
    event,
    edits,
    (mapping, happened, other, changes) => {
      const names = mapping.names(happened.database);
      const stored = names.stored(happened.key);
      const channel = channelOf({ ...happened, database: names.backendDatabase, key: stored });
      const payload = bulk(happened.space === "keyspace" ? "set" : stored);
      for (const model of [happened, other]) {
        const edit = (text, [at, length, put]) => text.slice(0, at) + put + text.slice(at + length);
        const pattern = changes.reduce(edit, channelOf(model));
        const subscription = new Subscription(mapping, "pattern", pattern);
        const patterns = subscription.sources.filter(({ kind }) => kind === "pattern");
        const heard = new Set(patterns.filter(({ name }) => compileGlob(name)(channel)).map(({ id }) => id));
        const taken = [...heard].filter((sourceId) => {
          const message = { kind: "pattern", sourceId, channel, payload };
          return subscription.takesNotification(message, inUserForm(mapping, message).channel);
        });
        const due = Number(compileGlob(pattern)(channelOf(happened)));
        matched += due;
        expect(taken.length, pattern).toBe(due);
      }
    },
  );
  fc.assert(property, { seed: Number(process.env.SEED ?? 1), numRuns: 1000 });
  expect(matched).toBeGreaterThan(200);
});
