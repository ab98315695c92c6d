// What one connection of the soak does before it leaves, tidily or not. Each checks its replies and leaves no key for long.
import assert from "node:assert/strict";
import { encode, ReplyError } from "../support/connection.ts";

async function all(client, commands) {
  const replies = await client.pipeline(commands);
  assert.ifError(replies.find((reply) => reply instanceof ReplyError));
  return replies;
}

async function strings({ client, name, random }) {
  const keys = Array.from({ length: 10 }, (_, i) => `${name}:${i}`);
  const value = "v".repeat(random.pick([10, 10, 1000, 20_000]));
  await all(client, [["MSET", ...keys.flatMap((key) => [key, value])]]);
  const values = await all(
    client,
    [...keys, ...keys].map((key) => ["GET", key]),
  );
  assert.deepEqual(values, Array(20).fill(value));
  assert.deepEqual(
    await all(client, [
      ["MGET", ...keys],
      ["DEL", ...keys],
    ]),
    [Array(10).fill(value), 10],
  );
}

async function hotKeys({ client, random }) {
  const command = () => [random.below(20) ? "GET" : "INCR", `hot:${random.below(8)}`];
  await all(client, Array.from({ length: 200 }, command));
}

async function transaction({ client, name }) {
  await all(client, [`WATCH ${name}`, `GET ${name}`]);
  const watched = await all(client, ["MULTI", `INCR ${name}`, `DEL ${name}`, "EXEC"]);
  const split = await all(client, ["MULTI", `INCR ${name}:a`, `INCR ${name}:b`, `DEL ${name}:a ${name}:b`, "EXEC"]);
  assert.deepEqual(
    [watched.at(-1), split.at(-1)],
    [
      [1, 1],
      [1, 1, 2],
    ],
  );
  await all(client, ["MULTI", `INCR ${name}`, "DISCARD", `WATCH ${name}`, "MULTI", `INCR ${name}`]);
}

async function scripts({ client, name, random }) {
  const text = `redis.call("SET", KEYS[1], ${random.below(50)}) return redis.call("DEL", KEYS[1])`;
  const sha = await client.call("SCRIPT", "LOAD", text);
  assert.deepEqual(
    await all(client, [
      ["EVAL", text, 1, name],
      ["EVALSHA", sha, 1, `${name}:other`],
    ]),
    [1, 1],
  );
}

async function moves({ client, name }) {
  const [from, to] = [`${name}:from`, `${name}:to`];
  const lists = await all(client, [`RPUSH ${from} x`, `LMOVE ${from} ${to} LEFT LEFT`, `LPOP ${to}`]);
  const sets = await all(client, [`SADD ${from} x`, `SUNIONSTORE ${to} ${from} ${name}`, `DEL ${from} ${to}`]);
  assert.deepEqual(
    [lists, sets],
    [
      [1, "x", "x"],
      [1, 1, 2],
    ],
  );
}

/** One key takes a link of its own; keys in two slots use the key watch. */
async function blocking({ client, name, random, connectOther }) {
  const keys = [name, `${name}:other`].slice(0, random.between(1, 2));
  client.send("BLPOP", ...keys, 0);
  using pusher = await connectOther();
  await pusher.call("RPUSH", name, "x");
  assert.deepEqual(await client.read(), [name, "x"]);
  assert.equal(await client.call("BLPOP", ...keys, 0.01), null);
  client.send("BLPOP", ...keys, 0);
  await Bun.sleep(10);
}

async function subscription({ client, name, random, options, connectOther }) {
  const [subscribe, publish] = random.pick([
    ["SUBSCRIBE", "PUBLISH"],
    ["PSUBSCRIBE", "PUBLISH"],
    ["SSUBSCRIBE", "SPUBLISH"],
  ]);
  const next = () => (options.protocol === 3 ? client.readPush() : client.read());
  client.send(subscribe, name);
  await next();
  using publisher = await connectOther();
  await publisher.call(publish, name, "hello");
  assert.equal((await next()).at(-1), "hello");
}

async function tracking({ client, name }) {
  await client.call("HELLO", 3);
  await all(client, ["CLIENT TRACKING ON", `GET ${name}`, `SET ${name} x PX 100`]);
  assert.equal((await client.readPush())[0], "invalidate");
}

async function vanishing({ client, name }) {
  client.write(`${encode(["MGET", name, "hot:0", "hot:1"]).repeat(50)}*2\r\n$3\r\nGET\r\n$100\r\nhalf`);
  await client.read();
  client.socket.resetAndDestroy();
}

export const VISITS = [strings, hotKeys, transaction, scripts, moves, blocking, subscription, tracking, vanishing];
