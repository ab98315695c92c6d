import { formCluster, inSync, type LocalShard } from "../src/cli/local/cluster.ts";
import type { Sandbox } from "../src/cli/local/sandbox.ts";
import { findServer, LocalServer } from "../src/cli/local/server.ts";
import { callOnce, field } from "./connection.ts";

export interface Backend {
  /** Of all nodes, replicas included. */
  ports: number[];
  pids: number[];
  /** Waits until the replicas hold all that was written. */
  replicated(): Promise<unknown>;
}

export interface ClusterShape {
  shards: number;
  replicas?: number;
}

async function describe(shards: LocalShard[]): Promise<Backend> {
  const ports = shards.flatMap(({ primary, replicas }) => [primary, ...replicas]).map(({ port }) => port);
  const pids = ports.map(async (port) => {
    // Local servers tick faster than Redis's default in order to start quickly, which would count as the shards' CPU.
    await callOnce(port, "CONFIG", "SET", "hz", "10");
    return field(await callOnce(port, "INFO", "server"), "process_id");
  });
  const replicated = () =>
    Promise.all(shards.flatMap(({ primary, replicas }) => replicas.map((replica) => inSync(replica, primary))));
  return { ports, pids: await Promise.all(pids), replicated };
}

function servers(sandbox: Sandbox, length: number): LocalServer[] {
  return Array.from({ length }, () => new LocalServer(sandbox, findServer()));
}

export async function cluster(sandbox: Sandbox, { shards, replicas = 0 }: ClusterShape): Promise<Backend> {
  const members = servers(sandbox, shards).map((primary) => ({ primary, replicas: servers(sandbox, replicas) }));
  await formCluster(members);
  return describe(members);
}

export async function standalones(sandbox: Sandbox, count: number): Promise<Backend> {
  const members = servers(sandbox, count).map((primary) => ({ primary, replicas: [] }));
  await Promise.all(members.map(({ primary }) => primary.start()));
  return describe(members);
}
