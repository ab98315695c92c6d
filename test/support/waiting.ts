import { parseInfo } from "./connection.ts";
import { until } from "./until.ts";

/** Waits until a proxy or a server counts exactly this many blocked clients. */
export function untilBlocked(side, count) {
  return until(async () => parseInfo(await side.call("INFO", "clients")).blocked_clients === count);
}

/** A new connection that is blocked in `command`, behind those that already are. */
export async function blockedIn(side, command, options = {}) {
  const connection = await side.connect(options);
  const before = (await connection.info("clients")).blocked_clients;
  connection.send(...command.split(" "));
  await untilBlocked(side, before + 1);
  return connection;
}

/** A measure of the proxy's, such as `leases`, added up over the shards. */
export async function overShards(proxy, measure) {
  const cells = (await proxy.call("INFO", "proxy")).matchAll(new RegExp(`,${measure}=(\\d+)`, "g"));
  return [...cells].map((match) => Number(match[1])).reduce((sum, count) => sum + count);
}
