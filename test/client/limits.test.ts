import { afterAll, beforeAll, expect, test } from "bun:test";
import { once } from "node:events";
import net from "node:net";
import { encode } from "../support/connection.ts";
import { startProxy } from "../support/proxy.ts";
import { startRelay } from "../support/relay.ts";
import { startRelayed } from "../support/relayed.ts";
import { startStandalone } from "../support/servers.ts";
import { until } from "../support/until.ts";

const MB = 1024 * 1024;

let server;
beforeAll(async () => {
  server = await startStandalone();
  await server.call("SETRANGE", "big", MB - 1, "x");
});
afterAll(() => server.stop());

/** A client that reads nothing until it is asked to. */
async function deaf(proxy) {
  const socket = net.connect({ host: "127.0.0.1", port: proxy.port }).pause();
  socket.on("error", () => {});
  await once(socket, "connect");
  return Object.assign(socket, { [Symbol.dispose]: () => socket.destroy() });
}

async function readBytes(socket, count) {
  const chunks = [];
  let size = 0;
  for await (const chunk of socket.iterator({ destroyOnReturn: false })) {
    chunks.push(chunk);
    size += chunk.length;
    if (size >= count) break;
  }
  return Buffer.concat(chunks).toString("latin1");
}

const times = (count, ...command) => Buffer.from(encode(command).toString("latin1").repeat(count), "latin1");

test("maxclients holds over all workers, and a place that is freed can be taken", async () => {
  await using proxy = await startProxy(server, { workers: 2, maxclients: 5 });
  const clients = await Promise.all(Array.from({ length: 5 }, () => proxy.connect()));
  for (const client of clients) await client.call("PING");
  using extra = await deaf(proxy);
  expect(await readBytes(extra, 99)).toBe("-ERR max number of clients reached\r\n");
  clients[0].socket.destroy();
  await until(async () => (await clients[1].info("clients")).connected_clients === 4);
  expect(await proxy.call("PING")).toBe("PONG");
  for (const client of clients) client.socket.destroy();
});

test("the idle timeout closes an idle client, but not one that is blocked or subscribed", async () => {
  await using proxy = await startProxy(server, { timeout: 1 });
  using blocked = await proxy.connect();
  using subscriber = await proxy.connect();
  blocked.send("BLPOP", "later", 0);
  await subscriber.call("SUBSCRIBE", "news");
  using idle = await proxy.connect();
  await idle.closed;
  await server.call("RPUSH", "later", "job");
  await server.call("PUBLISH", "news", "hi");
  expect([await blocked.read(), await subscriber.read()]).toEqual([
    ["later", "job"],
    ["message", "news", "hi"],
  ]);
});

test("a client that does not authenticate has small limits and a deadline", async () => {
  await using locked = await startStandalone({ password: "secret" });
  await using proxy = await startProxy(locked, { auth_timeout: 700 });
  using welcome = await proxy.connect();
  for (const [input, text] of [
    ["*11\r\n", "multibulk"],
    ["*1\r\n$16385\r\n", "bulk"],
  ]) {
    using client = await deaf(proxy);
    client.write(input);
    expect(await readBytes(client, 99)).toBe(`-ERR Protocol error: unauthenticated ${text} length\r\n`);
  }
  using late = await proxy.connect({ password: null });
  await late.closed;
  expect(await welcome.call("PING")).toBe("PONG");
});

test("an HTTP request is dropped before its body can run", async () => {
  await using proxy = await startProxy(server);
  using client = await proxy.connect();
  client.write("POST / HTTP/1.1\r\nHost: localhost\r\n\r\nSET posted 1\r\n");
  expect(await client.closed).toBe("");
  expect(await proxy.call("EXISTS", "posted")).toBe(0);
  await proxy.logged("HTTP request");
});

test("a million commands written before any reply is read are all answered", async () => {
  await using proxy = await startProxy(server);
  using client = await deaf(proxy);
  await server.call("SET", "word", "sixteen letters.");
  await new Promise((resolve) => client.write(times(1_000_000, "GET", "word"), resolve));
  const expected = "$16\r\nsixteen letters.\r\n".repeat(1_000_000);
  expect((await readBytes(client, expected.length)) === expected).toBe(true);
});

test("a client that half-closes gets every reply", async () => {
  await using proxy = await startProxy(server);
  using client = await deaf(proxy);
  client.end(times(20, "GET", "big"));
  expect((await readBytes(client, Number.POSITIVE_INFINITY)).length).toBe(20 * (MB + `$${MB}\r\n\r\n`.length));
});

test.each(["BLPOP nothing 0", "WAIT 1 0"])("also those before a %s, in which it is closed", async (blocking) => {
  await using proxy = await startProxy(server);
  using client = await deaf(proxy);
  client.end(`SET before 1\r\n${blocking}\r\n`);
  expect(await readBytes(client, Number.POSITIVE_INFINITY)).toBe("+OK\r\n");
});

test("replies that wait for the rest of their pipeline do not reach max_client_output", async () => {
  await using proxy = await startProxy(server, { max_client_output: 4096 });
  using client = await proxy.connect();
  const pairs = Array.from({ length: 20 }, () => ["GETRANGE big 0 999", "CONFIG GET maxmemory"]);
  expect(await client.pipeline(pairs.flat())).toHaveLength(40);
});

test("a client that does not read stops costing the backend, and others go on", async () => {
  await using proxy = await startProxy(server);
  using client = await deaf(proxy);
  const before = await server.primary.calls("get");
  client.write(times(5000, "GET", "big"));
  await until(async () => (await proxy.metric("buffer_memory_bytes")) > 10 * MB);
  for (let i = 0; i < 20; i++) expect(await proxy.call("STRLEN", "big")).toBe(MB);
  expect((await server.primary.calls("get")) - before).toBeLessThan(200);
  client.destroy();
  await until(async () => (await proxy.metric("buffer_memory_bytes")) < MB);
});

test.each([
  ["max_client_input", () => `*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$${9 * MB}\r\n${"x".repeat(8 * MB)}`],
  ["max_client_output", () => times(60, "GET", "big")],
])("a client past %s is closed, and named in the log", async (parameter, input) => {
  await using proxy = await startProxy(server, { [parameter]: "4mb" });
  using client = await deaf(proxy);
  client.write(input());
  await proxy.logged(`closed a client at ${parameter}`);
  expect(await proxy.metric("evicted_clients_total")).toBe(1);
});

test("max_buffer_memory closes the client that holds most, whichever worker has it", async () => {
  await using proxy = await startProxy(server, { workers: 2, max_buffer_memory: "20mb" });
  const begin = async (size) => {
    const client = await proxy.connect();
    client.write(`*2\r\n$6\r\nSTRLEN\r\n$${size + 1}\r\n${"x".repeat(size)}`);
    return client;
  };
  using worst = await begin(12 * MB);
  await until(async () => (await proxy.metric("buffer_memory_bytes")) > 12 * MB);
  const modest = [await begin(3 * MB), await begin(3 * MB), await begin(3 * MB)];
  await worst.closed;
  for (const client of modest) {
    client.write("x\r\n");
    expect(await client.read()).toBe(0);
    client.socket.destroy();
  }
});

test("max_buffer_memory passes by a client with NO-EVICT", async () => {
  await using proxy = await startProxy(server, { max_buffer_memory: "4mb" });
  using exempt = await proxy.connect();
  using other = await proxy.connect();
  await exempt.call("CLIENT", "NO-EVICT", "ON");
  exempt.write(`*2\r\n$6\r\nSTRLEN\r\n$${3 * MB + 1}\r\n${"x".repeat(3 * MB)}`);
  other.write(`*2\r\n$6\r\nSTRLEN\r\n$${2 * MB + 1}\r\n${"x".repeat(2 * MB)}`);
  await other.closed;
  exempt.write("x\r\n");
  expect(await exempt.read()).toBe(0);
});

test("a slow shard pauses a mass insertion instead of filling the proxy, and no key is lost", async () => {
  await using relayed = await startRelayed({}, { backend_timeout: 30_000 });
  const { relays, proxy } = relayed;
  using client = await deaf(proxy);
  const count = 300_000;
  relays[1].hold();
  client.write(Array.from({ length: count }, (_, i) => `SET key:${i} ${"v".repeat(100)}\r\n`).join(""));
  using observer = await proxy.connect();
  const held = async () => (await observer.info("proxy")).buffer_memory_bytes;
  await until(async () => (await held()) > MB);
  const uptime = performance.now();
  await until(async () => expect(await held()).toBeLessThan(4 * MB) ?? performance.now() > uptime + 400);
  relays[1].release();
  expect((await readBytes(client, count * 5)) === "+OK\r\n".repeat(count)).toBe(true);
  expect(await proxy.call("DBSIZE")).toBe(count);
});

test("no more than max_client_requests of one client are in flight", async () => {
  await using relay = await startRelay(server);
  await using proxy = await startProxy(relay, { max_client_requests: 8 });
  using client = await proxy.connect();
  await client.call("DEL", "counted");
  relay.hold();
  const replies = client.pipeline(Array(100).fill("INCR counted"));
  await until(async () => Number(await server.call("GET", "counted")) >= 8);
  expect(await proxy.call("PING")).toBe("PONG");
  expect(await server.call("GET", "counted")).toBe("8");
  relay.release();
  expect((await replies).at(-1)).toBe(100);
});
