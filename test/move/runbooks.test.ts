// The runbooks of docs/operations.md, step by step.
import { describe, expect, test } from "bun:test";
import { copyFileSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { Sandbox } from "../../src/cli/local/sandbox.ts";
import { backends, FULL } from "../support/differential.ts";
import { run, startProxy } from "../support/proxy.ts";
import { readKeys, writeSamples } from "../support/sample-keys.ts";
import { startCluster } from "../support/servers.ts";
import { until } from "../support/until.ts";
import { writeUntilStopped } from "./moving.ts";

async function manage(...args) {
  const { status, log } = await run(["redis-cli", "--cluster", ...args]);
  expect(status, log.slice(-500)).toBe(0);
}

describe.concurrent.if(FULL)("runbooks", () => {
  test("backup and restore", async () => {
    await using cluster = await startCluster();
    const pins = { pin: "pinned:" };
    await using proxy = await startProxy(cluster, pins);
    using client = await proxy.connect({ db: 5 });
    const keys = [...(await writeSamples(client, "pinned:")), ...(await writeSamples(client, "other:"))];
    const saved = await readKeys(client, keys);
    const filesOf = ({ folder }) => [join(folder, "dump.rdb"), join(folder, "backup.rdb")];

    await client.call("BGSAVE");
    for (const node of cluster.primaries) {
      await until(async () => Number((await node.info("persistence")).rdb_bgsave_in_progress) === 0);
      copyFileSync(...filesOf(node));
    }
    await client.pipeline(["FLUSHALL", "SET since backup", "SAVE"]);

    await proxy.kill("SIGTERM");
    await Promise.all(cluster.primaries.map((node) => node.kill("SIGTERM")));
    for (const node of cluster.primaries) copyFileSync(...filesOf(node).reverse());
    await Promise.all(cluster.primaries.map((node) => node.start()));
    await using restarted = await startProxy(cluster, pins);
    using reader = await restarted.connect({ db: 5 });
    expect(await readKeys(reader, keys)).toEqual(saved);
    expect(await reader.call("DBSIZE")).toBe(keys.length);
  });

  test("adding and removing a shard under writes", async () => {
    await using cluster = await startCluster({ shards: 2 });
    await using proxy = await startProxy(cluster);
    using client = await proxy.connect({ db: 3 });
    const check = writeUntilStopped([client]);
    const { address } = cluster.primaries[0];

    await cluster.addShard();
    const added = cluster.primaries.at(-1);
    const id = await added.id();
    // Enough slots that some of the client's keys go along.
    await manage("rebalance", address, "--cluster-use-empty-masters", "--cluster-weight", `${id}=0.1`);
    await until(async () => (await added.calls("set")) > 0);
    await cluster.settle();
    await manage("rebalance", address, "--cluster-weight", `${id}=0`);
    await manage("del-node", address, id);
    await added.kill("SIGTERM");
    await check();
  });

  const newer = backends.find(({ name, major }) => name.startsWith("Redis") && major > backends[0].major);
  test.if(newer !== undefined)("upgrading the nodes under writes", async () => {
    await using sandbox = new Sandbox();
    const server = join(sandbox.folder, "redis-server");
    symlinkSync(backends[0].server, server);
    await using cluster = await startCluster({ server, replicas: 1 });
    await using proxy = await startProxy(cluster);
    using client = await proxy.connect({ db: 3 });
    const check = writeUntilStopped([client]);
    rmSync(server);
    symlinkSync(newer.server, server);
    const upgrade = async (replica) => {
      await replica.kill("SIGTERM");
      await replica.start();
      await until(async () => (await replica.info("replication")).master_link_status === "up");
    };

    for (const [index, { replicas }] of cluster.shards.entries()) {
      await upgrade(replicas[0]);
      await cluster.settle();
      await replicas[0].call("CLUSTER", "FAILOVER");
      const { port } = await cluster.promoted(index);
      await cluster.settle();
      await until(async () => (await proxy.call("INFO", "proxy")).includes(`:${port},role=primary`));
      await upgrade(replicas[0]);
    }
    await check();
    for (const node of cluster.nodes) expect((await node.info("server")).redis_version).toBe(newer.version);
  });
});
