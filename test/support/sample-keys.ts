// Keys of every type, and a way to read them back that does not depend on a server's version or encodings.
import { chunk, ReplyError } from "./connection.ts";

const IN_A_YEAR = Date.now() + 365 * 86_400_000;

export async function runAll(connection, commands) {
  const replies = await connection.pipeline(commands);
  const failure = replies.find((reply) => reply instanceof ReplyError);
  if (failure) throw failure;
  return replies;
}

/** Gives the keys' names. */
export async function writeSamples(connection, prefix) {
  const commands = [
    ["SET", "text", "\x00\xff\r\n"],
    ["SET", "\xfe\x00{odd}*", "binary name"],
    ["SET", "empty", ""],
    ["SET", "expiring", "soon", "PXAT", IN_A_YEAR],
    ["PFADD", "counted", "a", "b"],
    ["RPUSH", "list", "b", "", "a", "b"],
    ["PEXPIREAT", "list", IN_A_YEAR + 1],
    ["SADD", "set", ...Array.from({ length: 1500 }, (_, i) => `member ${i}`)],
    ["ZADD", "zset", "0.1", "a", "inf", "b", "-inf", "c", "1e-300", "d"],
    ["HSET", "hash", "field", "value", "\xff", ""],
    ...[1, 2, 3, 4, 5, 6].map((time) => ["XADD", "stream", `${time}-1`, "same", "x", "same", time]),
    ["XGROUP CREATE", "stream", "workers", "0"],
    ["XGROUP CREATE", "stream", "idle", "$"],
    ["XGROUP CREATECONSUMER", "stream", "idle", "nobody"],
    ["XREADGROUP GROUP workers first COUNT 3 STREAMS", "stream", ">"],
    ["XREADGROUP GROUP workers second COUNT 2 STREAMS", "stream", ">"],
    ["XACK", "stream", "workers", "2-1"],
    ["XCLAIM", "stream", "workers", "second", 0, "3-1", "RETRYCOUNT", 7],
    // These two leave pending ids whose entries are gone.
    ["XTRIM", "stream", "MINID", "2"],
    ["XDEL", "stream", "4-1", "6-1"],
    ["XGROUP CREATE", "unused stream", "workers", "$", "MKSTREAM"],
  ];
  await runAll(
    connection,
    commands.map(([name, key, ...args]) => [...name.split(" "), prefix + key, ...args]),
  );
  return [...new Set(commands.map(([, key]) => prefix + key))];
}

async function readStream(connection, key) {
  const facts = Object.fromEntries(chunk(await connection.call("XINFO", "STREAM", key), 2));
  const groups = [];
  for (const fields of await connection.call("XINFO", "GROUPS", key)) {
    const { name, consumers, "last-delivered-id": delivered } = Object.fromEntries(chunk(fields, 2));
    const pending = await connection.call("XPENDING", key, name, "-", "+", 100_000);
    groups.push([name, consumers, delivered, pending.map(([id, consumer, , count]) => [id, consumer, count])]);
  }
  const counters = ["last-generated-id", "entries-added", "max-deleted-entry-id"].map((name) => facts[name]);
  return { counters, groups, entries: await connection.call("XRANGE", key, "-", "+") };
}

const READERS = {
  none: () => null,
  string: (connection, key) => connection.call("GET", key),
  list: (connection, key) => connection.call("LRANGE", key, 0, -1),
  set: async (connection, key) => (await connection.call("SMEMBERS", key)).sort(),
  hash: async (connection, key) => chunk(await connection.call("HGETALL", key), 2).sort(),
  zset: async (connection, key) =>
    chunk(await connection.call("ZRANGE", key, 0, -1, "WITHSCORES"), 2).map(([member, score]) => [
      member,
      Number(score.replace("inf", "Infinity")),
    ]),
  stream: readStream,
};

export async function readKeys(connection, keys) {
  const contents = {};
  for (const key of keys) {
    const type = await connection.call("TYPE", key);
    contents[key] = [type, await connection.call("PEXPIRETIME", key), await READERS[type](connection, key)];
  }
  return contents;
}

/** Every name in one database of the backend itself, sorted. */
export async function storedNames(backend, db = 0) {
  const lists = backend.primaries.map(async (primary) => {
    using connection = await primary.connect({ db });
    return await connection.call("KEYS", "*");
  });
  return (await Promise.all(lists)).flat().sort();
}

export const RECORD = "__slotless:x{0}record";

/** Runs a command whose first argument is a stored name on the node that has it. */
export async function direct(backend, command, key, ...args) {
  const node = backend.primaryOf ? await backend.primaryOf(key) : backend.primary;
  return node.call(command, key, ...args);
}

export async function recordOf(backend) {
  return JSON.parse(await direct(backend, "GET", RECORD));
}
