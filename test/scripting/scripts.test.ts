import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { backends, startPair } from "../support/differential.ts";

const sha = (text) => Bun.SHA1.hash(text, "hex");
const run = (text, keys = [], ...args) => ["EVAL", text, keys.length, ...keys, ...args];
const RELAY = "return redis.call(unpack(ARGV))";
const library = (body) => `#!lua name=shop\nredis.register_function('serve', function(KEYS, ARGV)\n${body}\nend)`;

describe.each(backends)("scripts on $name", (backend) => {
  let pair;
  beforeAll(async () => {
    pair = await startPair(backend, { workers: 2, ...(backend.cluster && { pin: ["job:"], pin_database: [4] }) });
  });
  afterAll(() => pair.stop());

  describe.each([0, 3, 4])("in database %d", (db) => {
    const same = (...commands) => pair.compare(commands, { db });

    test("a script sees the user's keys and arguments, and nothing more", () =>
      same(
        run("return {KEYS, ARGV}", ["a", "{a}2"], "x", ""),
        run("return {KEYS, ARGV, #KEYS, #ARGV, ...}"),
        run("return {KEYS, ARGV}", ["job:1", "job:{2}"], 1),
        run("redis.call('SET', KEYS[1], 1) return KEYS", ["__slotless:d3:abcdx"]),
        "GET __slotless:d3:abcdx",
      ));

    test("keys that a script builds land where a client finds them", () =>
      same(
        run("redis.call('SET', KEYS[1] .. ':' .. redis.call('INCR', KEYS[1]), 'x')", ["job:id"]),
        run("redis.call('MSET', KEYS[1] .. 1, 'x', KEYS[1] .. 2, 'y')", ["{a}"]),
        run("return redis.call('SET', 12.5, redis.call('INCR', 12.5))"),
        run("redis.call('SET', '\xff\x00\r\n{', 1)"),
        ...["KEYS *", "MGET job:id:1 {a}2 12.5", "SELECT 1", "KEYS *"],
      ));

    test("every kind of key position is mapped, and replies name the user's keys", () => {
      const calls = [
        ...[
          "RPUSH job:l 3 1 2",
          "LMPOP 2 job:no job:l LEFT",
          "SORT job:l LIMIT 0 5 STORE job:store",
          "ZADD job:z 1 x 2 y",
        ],
        ...[
          "ZUNIONSTORE job:u 2 job:z job:z WEIGHTS 1 2",
          "ZMPOP 1 job:u MIN",
          "OBJECT ENCODING job:z",
          "COPY job:z job:c",
        ],
        ...[
          "XADD job:s 1-1 f v",
          "XGROUP CREATE job:s streams 0",
          "XREAD COUNT 1 STREAMS job:s job:no 0 0",
          "KEYS job:sto*",
        ],
        ...[
          "XREADGROUP GROUP streams c STREAMS job:s >",
          "XREADGROUP GROUP none c STREAMS job:s >",
          "RENAME job:c job:d",
        ],
        ...[
          "GEOADD job:g 1 1 x",
          "GEORADIUS job:g 1 1 5 km COUNT 1 STORE job:near",
          "BITOP NOT job:b job:no",
          "DEL job:d job:e",
        ],
        ...[
          "GET",
          "GET job:a b",
          "MSET job:a",
          "ZUNION x job:z",
          "OBJECT NOPE job:z",
          "NOSUCH job:a",
          "SUBSCRIBE x",
          "PING",
        ],
      ];
      const inResp3 = run("redis.setresp(3) return redis.call('XREAD', 'STREAMS', KEYS[1], 0)", ["job:s"]);
      return same(...calls.map((call) => run(RELAY, [], ...call.split(" "))), inResp3, "KEYS *");
    });

    test("the other ways to redis.call are mapped too", () =>
      same(
        run("_G.redis.call('SET', 'a', 1)"),
        run('loadstring(\'redis.call("SET", "b", ...)\')(2)'),
        run(
          'local parts = {\'_G["redis"].pcall\', \'("SET", "c", 3)\'} load(function() return table.remove(parts, 1) end)()',
        ),
        run("coroutine.wrap(function() redis.call('SET', 'd', 4) end)()"),
        run("return {loadstring('return return')}"),
        ...(backend.name.startsWith("Valkey") ? [run("server.call('SET', 'e', 5)")] : []),
        ...(backend.major === 7 ? [run("getfenv(0).redis.call('SET', 'f', 6) getfenv().redis.call('INCR', 'f')")] : []),
        "MGET a b c d e f",
      ));

    test("errors have the user's SHA1, line and key names", () =>
      same(
        "SET a text",
        run("\n\nreturn redis.call('INCR', KEYS[1])", ["a"]),
        run("#!lua\nlocal function f()\n  local x = redis.call('LPOP', KEYS[1])\nend\nf()", ["a"]),
        run("-- it's\nlocal s = [[return redis.call(]] .. 'return redis.call(' .. \"\\\"\"\nreturn s"),
        run("\nreturn {pcall(redis.call, 'INCR', KEYS[1])}", ["a"]),
        run("return redis.pcall('XGROUP', 'SETID', KEYS[1], 'g', 0).err", ["b"]),
        run("redis.call('XADD', 'b', '1-1', 'f', 'v') return redis.pcall('XGROUP', 'SETID', 'b', 'g', 0).err"),
        ...["\nerror('own')", "\n\nreturn nothing", "x = 1", "error({err = 'MINE x'})", "redis.call()"].map((text) =>
          run(text),
        ),
        ...["redis.call('GET', {})", "return 1 +", "if true then", "end", "#!lua", "#!js\nreturn 1"].map((text) =>
          run(text),
        ),
        ...["EVAL return x", "EVAL return -1", "EVAL return 2 a", "EVALSHA short 0", `EVALSHA ${sha("none")} 0`],
        ["EVAL_RO", "\nredis.call('DEL', KEYS[1])", 1, "a"],
        run("#!lua flags=no-writes\nredis.call('DEL', KEYS[1])", ["a"]),
      ));

    test("an error that looks like a node's is the script's reply, and it runs once", () => {
      const errors = ["MOVED 15495 127.0.0.1:1", "ASK 15495 :1", "TRYAGAIN x", "CLUSTERDOWN x", "LOADING x", "BUSY x"];
      const returning = "redis.call('INCR', KEYS[1]) return {err = ARGV[1]}";
      return same(
        ...errors.map((text) => run(returning, ["a"], text)),
        ...errors.map((text) => run("redis.call('INCR', KEYS[1]) error({err = ARGV[1]})", ["a"], text)),
        ["EVALSHA", sha(returning), 1, "a", "NOSCRIPT No matching script. Please use EVAL."],
        "GET a",
      );
    });

    test("so it is once the script is loaded, however it makes the error", () => {
      const makers = [
        "return {err = ARGV[1]}",
        "return {['er' .. 'r'] = ARGV[1]}",
        "local t = {} t.err = ARGV[1] return t",
        "local t = {} rawset(t, 'err', ARGV[1]) return t",
        "return cjson.decode(ARGV[2])",
        "local r = redis return r.error_reply(ARGV[1])",
        "return redis.error_reply(ARGV[1])",
        "return {ARGV[1]}",
      ];
      const text = "TRYAGAIN x";
      const call = (maker) => run(`redis.call('INCR', KEYS[1]) ${maker}`, ["a"], text, JSON.stringify({ err: text }));
      return same(...makers.flatMap((maker) => Array(10).fill(call(maker))), "GET a");
    });

    test("a script without keys has its effects once, wherever its first key is", () =>
      same(
        ...["a", "b", "c", "b"].map((key) => run("return redis.call('INCR', ARGV[1])", [], key)),
        run("repeat until pcall(redis.call, 'INCR', 'c') return redis.pcall('GET', 'c')"),
        run("local ok = coroutine.resume(coroutine.create(function() redis.call('INCR', 'b') end)) return ok"),
        run("redis.call('PUBLISH', 'news', 'x') return redis.call('INCR', 'a')"),
        run("return redis.call('PUBLISH', 'news', 'x')"),
        ...(db === 4 ? [] : [run("return redis.call('SPUBLISH', 'job:news', 'x')")]),
        "MGET a b c",
      ));

    test("scripts run inside MULTI and under WATCH", () => {
      const text = "return redis.call('INCRBY', KEYS[1], 10)";
      return same(
        ...["SCRIPT FLUSH", "MULTI", ["SCRIPT", "LOAD", text], ["EVALSHA", sha(text), 1, "a"], "INCR a"],
        ...[run(RELAY, [], "INCR", "a"), run(RELAY, [], "INCR", "b"), `EVALSHA ${sha("none")} 0`, "EXEC"],
        ...["WATCH a", "MULTI", run(RELAY, [], "INCR", "a"), run("return redis.call('LPOP', KEYS[1])", ["a"]), "EXEC"],
        ...["MULTI", run(RELAY, [], "INCR", "c"), "EXEC", "MULTI", ["EVALSHA", sha(text), 1, "c"], "INCR b", "EXEC"],
      );
    });

    test("functions see the user's names, and are listed as they were loaded", () => {
      const code = library(
        "local n = redis.call('INCR', KEYS[1] .. ARGV[1])\nreturn redis.call(ARGV[2], KEYS[1] .. ARGV[1])",
      );
      const reader = `#!lua name=reader\nlocal function get(_, args) return redis.call('GET', args[1]) end
        local level = redis.LOG_DEBUG redis.register_function{function_name='peek', callback=get, flags={'no-writes'}}`;
      return same(
        ...["FUNCTION FLUSH", ["FUNCTION", "LOAD", code], ["FUNCTION", "LOAD", code], "FUNCTION LIST WITHCODE"],
        ...["FCALL serve 1 job: 1 GET", "FCALL serve 1 {b} 1 LPOP", "FCALL_RO serve 1 {b} 1 GET", "FCALL nothing 0"],
        ...[["FUNCTION", "LOAD", reader], "FCALL_RO peek 0 {b}1", "FUNCTION LIST LIBRARYNAME read*", "FUNCTION STATS"],
        ...["MULTI", "FCALL serve 1 {c} 1 GET", "FCALL peek 0 {c}1", "EXEC", "FCALL serve x", "KEYS *"],
        ...[
          ["FUNCTION", "LOAD", "#!lua name=bad\n\nreturn +"],
          ["FUNCTION", "LOAD", "no shebang"],
        ],
        ...["FUNCTION DELETE shop", "FUNCTION DELETE shop", "FCALL serve 1 a 1 GET"],
      );
    });
  });

  test.if(backend.cluster)("the metatable of strings can be read, and not changed", async () => {
    const call = (code) => pair.proxy.call(...run(code, ["a"]));
    expect(await call("return getmetatable('').__index.upper('a')")).toBe("A");
    await expect(call("getmetatable('').__index = 1")).rejects.toThrow("readonly table");
  });

  test("SCRIPT LOAD, EXISTS and FLUSH", () =>
    pair.compare([
      ...[
        "SCRIPT FLUSH",
        ["SCRIPT", "LOAD", "return 1"],
        run("return 2"),
        run("return +"),
        ["SCRIPT", "LOAD", "if x then"],
      ],
      ["SCRIPT", "EXISTS", ...["return 1", "return 2", "return +", "return 3"].map(sha), "x"],
      ...[`EVALSHA ${sha("return 1").toUpperCase()} 1 c`, `EVALSHA_RO ${sha("return 2")} 0`, "DBSIZE", "SCRIPT KILL"],
      ...["SCRIPT FLUSH NOW", "SCRIPT FLUSH ASYNC", `EVALSHA ${sha("return 1")} 0`, "FUNCTION KILL", "SCRIPT HELP"],
    ]));

  test("deeply nested, empty and long arrays pass unchanged", () =>
    pair.compare([
      run("local t = {} for i = 1, 20 do t = {t, {}, i, false} end return t"),
      run(
        "local t = {} for i = 1, 7990 do t[i] = 'job:' .. i end redis.call('SADD', KEYS[1], unpack(t)) return redis.call('EXISTS', unpack(t))",
        ["job:1"],
      ),
    ]));
});
