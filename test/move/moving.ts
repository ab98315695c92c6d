import { expect } from "bun:test";
import { runCli, startProxy } from "../support/proxy.ts";
import { startCluster, startStandalone } from "../support/servers.ts";

export const importing = (from, to, ...more) => ["import", from.url, "--backend", to.url, "--follow", ...more];

export async function cutOver(from, to, ...more) {
  const { status, log } = await runCli(importing(from, to, "--cut-over", ...more));
  expect(log).toContain("Switched");
  expect(status).toBe(0);
}

export async function refusal(from, to, ...more) {
  const { status, stderr } = await runCli(importing(from, to, "--cut-over", ...more));
  expect(status).toBe(1);
  return stderr;
}

/** Proxies in front of a source, with a cluster as their next backend. `from` and `to` are those servers as they start. */
export async function setUp(parameters = {}, count = 1, { from = startStandalone(), to = startCluster() } = {}) {
  const cleanup = new AsyncDisposableStack();
  const [source, cluster] = (await Promise.all([from, to])).map((one) => cleanup.use(one));
  const starting = Array.from({ length: count }, () =>
    startProxy(source, { next_backend: cluster.url, ...parameters }),
  );
  const proxies = (await Promise.all(starting)).map((proxy) => cleanup.use(proxy));
  const connect = async (options, at = 0) => cleanup.use(await proxies[at].connect(options));
  return { source, cluster, proxies, connect, [Symbol.asyncDispose]: () => cleanup.disposeAsync() };
}

export const isOnCluster = async (proxy) => (await proxy.metric("backend_mode")) === "cluster";

/** Each round of each client is one transaction, so every count and list shows a write that was lost or doubled. */
export function writeUntilStopped(clients) {
  let stopped = false;
  const counts = clients.map(async (client, at) => {
    let count = 0;
    while (!stopped) {
      const replies = await client.pipeline([
        "MULTI",
        `INCR count:${at}`,
        `RPUSH list:${at} ${++count}`,
        "INCR all",
        "EXEC",
      ]);
      expect(replies[4]).toEqual([count, count, expect.any(Number)]);
      const renewed = await client.pipeline([`SET login:${at}:${count} x`, `DEL login:${at}:${count - 1}`]);
      expect(renewed).toEqual(["OK", Number(count > 1)]);
      await Bun.sleep(1);
    }
    return count;
  });
  const ended = Promise.all(counts);
  ended.catch(() => {});
  return async () => {
    stopped = true;
    const totals = await ended;
    const [client] = clients;
    expect(Number(await client.call("GET", "all"))).toBe(totals.reduce((sum, count) => sum + count));
    expect((await client.call("KEYS", "login:*")).sort()).toEqual(totals.map((count, at) => `login:${at}:${count}`));
    expect(await client.call("DBSIZE")).toBe(3 * clients.length + 1);
  };
}
