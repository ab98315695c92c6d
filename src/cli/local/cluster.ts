import { randomBytes } from "node:crypto";
import { join } from "node:path";
import { SLOT_COUNT } from "../../backend/slot.ts";
import { freePort } from "./free-port.ts";
import type { LocalServer } from "./server.ts";
import { until } from "./until.ts";

export interface LocalShard<Server extends LocalServer = LocalServer> {
  primary: Server;
  replicas: Server[];
}

/** Starts the servers as one cluster, with the slots split as redis-cli splits them. */
export async function formCluster(shards: LocalShard[]): Promise<void> {
  const firstSlot = (index: number) => Math.round((index * SLOT_COUNT) / shards.length);
  const servers = shards.flatMap(({ primary, replicas }) => [primary, ...replicas]);
  await Promise.all([
    ...shards.map(({ primary }, i) => startPrimary(primary, `${firstSlot(i)}-${firstSlot(i + 1) - 1}`, i + 1)),
    ...shards.flatMap(({ replicas }) => replicas.map(startEmpty)),
  ]);
  await agree(servers);
  await Promise.all(shards.flatMap(({ primary, replicas }) => replicas.map((replica) => follow(replica, primary))));
  await agree(servers);
}

export async function startEmpty(server: LocalServer): Promise<void> {
  server.busPort = await freePort();
  await server.start();
}

/**
 * A node that starts as a primary refuses commands for two seconds, and one that starts as a replica does not.
 * So it starts as the replica of a placeholder where nothing listens, and takes its slots over.
 */
async function startPrimary(server: LocalServer, slots: string, epoch: number): Promise<void> {
  const [id, placeholder] = [randomBytes(20).toString("hex"), randomBytes(20).toString("hex")];
  const silent = await freePort();
  // Valkey crashes on SPUBLISH if a node was loaded without a shard id.
  await Bun.write(
    join(server.folder, "nodes.conf"),
    `${placeholder} ${server.host}:${silent}@${silent},,shard-id=${id} master - 0 0 ${epoch} disconnected ${slots}\n` +
      `${id} :0@0,,shard-id=${id} myself,slave ${placeholder} 0 0 0 connected\n` +
      `vars currentEpoch ${epoch} lastVoteEpoch 0\n`,
  );
  await startEmpty(server);
  await until(async () => String(await server.call("CLUSTER", "INFO")).includes("cluster_state:ok"));
  await server.call("CLUSTER", "FAILOVER", "TAKEOVER");
  await server.call("CLUSTER", "FORGET", placeholder);
}

export async function follow(replica: LocalServer, primary: LocalServer): Promise<void> {
  await replica.call("CLUSTER", "REPLICATE", String(await primary.call("CLUSTER", "MYID")));
  await inSync(replica, primary);
}

export async function inSync(replica: LocalServer, primary: LocalServer): Promise<void> {
  const info = async (server: LocalServer) => String(await server.call("INFO", "replication"));
  await until(async () => (await info(replica)).includes("master_link_status:up"));
  // CLUSTER SLOTS leaves a replica out until something has been replicated to it. A new primary has no functions to lose.
  await primary.call("FUNCTION", "FLUSH");
  const offset = async (server: LocalServer) => Number(/master_repl_offset:(\d+)/.exec(await info(server))?.[1]);
  const target = await offset(primary);
  await until(async () => (await offset(replica)) >= target);
}

/** Waits until every server knows every other, and all give the same roles and slots. */
export async function agree(servers: LocalServer[]): Promise<void> {
  // Left alone, gossip takes seconds to reach everyone.
  const pingsOften = await setPingInterval(servers, 50);
  let nextMeeting = 0;
  await until(
    async () => {
      const views = await Promise.all(servers.map(viewOf));
      // A meeting of two nodes that know each other cuts their link, and Valkey takes over a second to open it again.
      // Meeting once more before then would keep some link down for ever.
      if (views.some((view) => isConnecting(view, servers))) return false;
      const knows = (index: number, peer: LocalServer) => views[index]?.includes(`@${peer.busPort} `);
      if (servers.every((peer) => knows(0, peer)) && new Set(views).size === 1) return true;
      if (performance.now() < nextMeeting) return false;
      // A meeting tells one node the state of another now, but not the reverse.
      await Promise.all(
        servers.flatMap((server, index) =>
          servers
            .filter((peer, other) => (pingsOften ? other < index && !knows(index, peer) : other !== index))
            .map((peer) => server.call("CLUSTER", "MEET", peer.host, peer.peerPort, peer.busPort)),
        ),
      );
      nextMeeting = performance.now() + 250;
      return false;
    },
    { interval: 25, what: "the cluster's nodes to agree" },
  );
  if (pingsOften) await setPingInterval(servers, 0);
}

/** Zero restores the default. Gives false for Redis 7.0, which lacks the setting. */
async function setPingInterval(servers: LocalServer[], milliseconds: number): Promise<boolean> {
  const results = await Promise.allSettled(
    servers.map((server) => server.call("CONFIG", "SET", "cluster-ping-interval", milliseconds)),
  );
  return results.every(({ status }) => status === "fulfilled");
}

function isConnecting(view: string, servers: LocalServer[]): boolean {
  const isDown = ({ busPort }: LocalServer) => new RegExp(`@${busPort} .* disconnected`).test(view);
  return view.includes("handshake") || servers.some(isDown);
}

async function viewOf(server: LocalServer): Promise<string> {
  const nodes = String(await server.call("CLUSTER", "NODES"))
    .trim()
    .split("\n");
  const roles = nodes.map((line) => {
    const [id, address, flags, primary, , , , link] = line.split(" ");
    return `${id} ${address?.match(/@\d+/)} ${flags?.match(/master|slave|handshake/)} ${primary} ${link}`;
  });
  const ranges = (await server.call("CLUSTER", "SLOTS")) as [number, number, ...[string, number, string][]][];
  const owners = ranges.map(
    ([first, last, ...nodes]) => `${first}-${last} ${nodes.map(([, port, id]) => `${id}:${port}`).sort()}`,
  );
  const epoch = String(await server.call("CLUSTER", "INFO")).match(/current_epoch:\d+/);
  return [epoch, ...roles, ...owners].sort().join("\n");
}
