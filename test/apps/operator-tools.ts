import { expect } from "bun:test";
import { freePort } from "../../src/cli/local/free-port.ts";
import { Program } from "../support/proxy.ts";
import { populate } from "../support/scans.ts";
import { until } from "../support/until.ts";

async function cli({ url }, args, input = "") {
  const child = Bun.spawn(["redis-cli", "-u", url, ...args], { stdin: Buffer.from(input), stderr: "pipe" });
  const [output, errors, status] = await Promise.all([child.stdout.text(), child.stderr.text(), child.exited]);
  expect({ errors, status }).toEqual({ errors: "", status: 0 });
  return output.trim();
}

export const redisCli = {
  async "loads inline commands with --pipe, and lists the keys with --scan"(proxy) {
    const keys = Array.from({ length: 300 }, (_, i) => `row:${i}`);
    expect(await cli(proxy, ["--pipe"], keys.map((key) => `INCR ${key}\r\n`).join(""))).toEndWith(
      "errors: 0, replies: 300",
    );
    expect(new Set((await cli(proxy, ["--scan", "--pattern", "row:*"])).split("\n"))).toEqual(new Set(keys));
  },

  async "finds the biggest key by length and by memory"(proxy) {
    using client = await proxy.connect();
    await populate(client, 50);
    await cli(proxy, ["-x", "SET", "video"], "v".repeat(600_000));
    for (const mode of ["--bigkeys", "--memkeys"]) {
      expect(await cli(proxy, [mode])).toMatch(/Sampled 51 keys.*Biggest string found ['"]+video/s);
    }
  },

  async "speaks RESP3 to a standalone"(proxy) {
    await proxy.call("HSET", "city", "name", "Oslo");
    expect(JSON.parse(await cli(proxy, ["-3", "--json", "HGETALL", "city"]))).toEqual({ name: "Oslo" });
    expect(JSON.parse(await cli(proxy, ["-3", "--json", "HELLO"]))).toMatchObject({ proto: 3, mode: "standalone" });
  },

  async "counts the keys of all shards with --stat"(proxy) {
    using client = await proxy.connect();
    await populate(client, 70);
    await using stat = new Program(["stdbuf", "-oL", "redis-cli", "-u", proxy.url, "--stat"]);
    const [, keys, clients] = await stat.logged(/^(\d+) +\S+ +(\d+) /m);
    expect(keys).toBe("70");
    expect(Number(clients)).toBeGreaterThanOrEqual(2);
  },
};

const DASHBOARD = [
  "redis_blocked_clients",
  "redis_commands_processed_total",
  "redis_config_maxclients",
  "redis_connected_clients",
  "redis_evicted_keys_total",
  "redis_expired_keys_total",
  "redis_memory_max_bytes",
  "redis_memory_used_bytes",
  "redis_slowlog_length",
  "redis_uptime_in_seconds",
];

async function scrape(address) {
  const text = await (await fetch(`http://${address}/metrics`)).text();
  return new Map([...text.matchAll(/^(redis_.*) (\S+)$/gm)].map(([, series, value]) => [series, Number(value)]));
}

export const redisExporter = {
  async "sees one standalone primary with all keys and all reads"(proxy) {
    using client = await proxy.connect();
    const keys = await populate(client, 40);
    const address = `127.0.0.1:${await freePort()}`;
    const options = ["-redis.addr", proxy.url, "-web.listen-address", address, "-check-keys", "key:*"];
    await using _ = new Program(["prometheus-redis-exporter", ...options]);
    const first = await until(() => scrape(address).catch(() => null));

    expect([first.get("redis_up"), first.get('redis_exporter_last_scrape_error{err=""}')]).toEqual([1, 0]);
    expect([...first.keys()].join("\n")).toMatch(/^redis_instance_info.*redis_mode="standalone".*role="master"/m);
    expect(DASHBOARD.filter((series) => !first.has(series))).toEqual([]);
    expect(first.get('redis_db_keys{db="db0"}')).toBe(40);
    expect(keys.map((key) => first.get(`redis_key_size{db="db0",key="${key}"}`))).toEqual(keys.map(() => 1));

    await client.pipeline(keys.map((key) => ["GET", key]));
    const second = await scrape(address);
    for (const series of ["redis_keyspace_hits_total", 'redis_commands_total{cmd="get"}']) {
      expect(second.get(series) - (first.get(series) ?? 0), series).toBeGreaterThanOrEqual(40);
    }
  },
};
