// Each family has a fuzzer of its own. Here they share pipelines and a worker, where one can stall or overtake another.
import { describe, test } from "bun:test";
import fc from "fast-check";
import { backends, FULL, startPair } from "../support/differential.ts";
import { startProxy } from "../support/proxy.ts";

const CLIENTS = 6;
const ROUNDS = Number(process.env.ROUNDS ?? (FULL ? 30 : 5));
const SEED = Number(process.env.SEED ?? 1);

// A letter stands for any key that usually has its type: string, list, set, sorted set, hash or stream.
const COMMANDS = `GET $s; SET $s #; INCR $s; APPEND $s #; GETDEL $s; MGET $s $s $s; MSET $s # $s #; MSETNX $s # $s #
  BITOP OR $s $s $s; LCS $s $s; RPUSH $l # #; LPOP $l; LRANGE $l 0 -1; LMOVE $l $l LEFT RIGHT; LMPOP 2 $l $l LEFT
  SORT $l STORE $l; SADD $t # #; SMEMBERS $t; SMOVE $t $t #; SUNION $t $t; SINTERSTORE $t $t $t; SINTERCARD 2 $t $t
  ZADD $z # #; ZRANGE $z 0 -1 WITHSCORES; ZUNIONSTORE $z 2 $z $z; ZINTER 2 $z $z; ZMPOP 2 $z $z MIN; HSET $h # #
  HGET $h #; XADD $x # f #; XREAD STREAMS $x $x 0 0; DEL $? $?; UNLINK $?; EXISTS $? $? $?; TOUCH $? $?; TYPE $?
  RENAME $s $s; RENAMENX $l $l; COPY $h $h REPLACE; MOVE $s 2; PUBLISH news #; PING; ECHO #; GET; NOSUCH #`
  .split(/[;\n]/)
  .map((line) => line.trim().split(" "));
const SCRIPTS = [
  ["EVAL", "return redis.call('INCR', KEYS[1])", 1, "$s"],
  ["EVAL", "redis.call('SET', KEYS[1], ARGV[1]) return redis.call('GET', KEYS[2])", 2, "$s", "$s", "#"],
  ["EVAL_RO", "return redis.call('MGET', KEYS[1], KEYS[2])", 2, "$s", "$s"],
  ["EVAL", "return redis.call('RPUSH', ARGV[1], redis.call('INCR', KEYS[1]))", 1, "$s", "$L", "#"],
];
const TYPES = [..."sltzhx"];

function pipelinesOf(client) {
  const named = (types, names) =>
    fc.constantFrom(...types.flatMap((type) => names.map((name) => `${name}${type}${client}`)));
  const NAMES = ["a", "b", "c", "{t}a", "{t}b"];
  const wordFor = (word) => {
    if (word === "#") return fc.nat(9);
    if (word === "$?") return named(TYPES, NAMES);
    if (word === "$L") return named(["l"], ["a", "b"]);
    if (!/^\$[a-z]$/.test(word)) return fc.constant(word);
    return fc.oneof({ arbitrary: named([word[1]], NAMES), weight: 20 }, { arbitrary: wordFor("$?"), weight: 1 });
  };
  const filled = (template) => fc.tuple(...template.map(wordFor));
  const command = fc.oneof(...[...COMMANDS, ...SCRIPTS].map(filled));
  const block = fc.array(command, { maxLength: 4 }).map((inner) => [["MULTI"], ...inner, ["EXEC"]]);
  const watched = fc.tuple(filled(["WATCH", "$s", "$l"]), block).map(([watch, rest]) => [watch, ...rest]);
  const popped = filled(["$l", "$l", "#"]).map(([other, key, item]) => [
    ["RPUSH", key, item],
    ["BLPOP", other, key, 0],
  ]);
  const piece = fc.oneof(
    { arbitrary: command.map((one) => [one]), weight: 24 },
    { arbitrary: block, weight: 4 },
    { arbitrary: watched, weight: 1 },
    { arbitrary: popped, weight: 1 },
    { arbitrary: fc.nat(2).map((database) => [["SELECT", database]]), weight: 1 },
  );
  const pipeline = fc.array(piece, { minLength: 10, maxLength: 50, size: "max" }).map((pieces) => pieces.flat());
  return fc.sample(pipeline, { seed: SEED * CLIENTS + client, numRuns: ROUNDS });
}

describe.each(backends.filter(({ cluster }) => cluster))("$name", (backend) => {
  test.each([
    ["one worker", {}, false],
    ["the query cache", { query_cache_enabled: 1, query_cache_mode: 1 }, false],
    ["two workers beside another proxy", { workers: 2 }, true],
  ])("clients that mix all families on keys of their own get Redis's replies, with %s", async (_, parameters, peer) => {
    await using pair = await startPair(backend, { backend_timeout: "20s", ...parameters });
    await using _peer = peer ? await startProxy(pair.backend) : null;
    const play = async (client) => {
      for (const commands of pipelinesOf(client))
        await pair.compare(commands, { flush: false, protocol: 2 + (client % 2) });
    };
    await Promise.all(Array.from({ length: CLIENTS }, (_, client) => play(client)));
  });
});
