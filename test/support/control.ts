import { join } from "node:path";
import { Control } from "../../src/backend/control/control.ts";
import { freePort } from "../../src/cli/local/free-port.ts";
import { defaultSettings } from "../../src/config/parameters.ts";
import { log } from "../../src/metrics/log.ts";
import { until } from "./until.ts";

log.level = "silent";

/** The control path alone, in this process. The backend is a URL, a list of them, or anything with a `url`. */
export async function startControl(backend, parameters = {}, options = { wait: false }) {
  const settings = { ...defaultSettings(), backend: [backend.url ?? backend].flat(), ...parameters };
  const control = await Control.connect(settings, options);
  return Object.assign(control, {
    settings,
    /** Refreshes until `check(shards)` holds, and gives the shards. */
    sees: (check) =>
      until(async () => {
        const { shards } = await control.refresh();
        return check(shards) && shards;
      }),
    /** Starts the probes, and gives a list that grows with each topology that they publish. */
    record() {
      const published = [];
      control.watch((topology) => published.push(topology));
      return published;
    },
    rounds(count) {
      const last = control.probeRound[0] + count;
      return until(() => control.probeRound[0] > last);
    },
    [Symbol.dispose]: () => control.close(),
  });
}

export const primaryPorts = (shards) => shards.map(({ primary }) => primary.port);
export const portsOf = (nodes) => nodes.map(({ port }) => port);

/**
 * Cuts a primary off from the cluster bus, in both directions, while clients still reach it. Its replica takes over.
 * It restarts on another bus port, with a record of its peers that points at a port where nothing listens.
 */
export async function isolatePrimary(cluster, index) {
  const { primary, replicas } = cluster.shards[index];
  await primary.kill();
  const record = Bun.file(join(primary.folder, "nodes.conf"));
  await record.write((await record.text()).replaceAll(/@\d+/g, `@${await freePort()}`));
  primary.busPort = await freePort();
  await primary.start();
  await until(async () => (await primary.call("CLUSTER", "INFO")).includes("cluster_state:ok"));
  await replicas[0].call("CLUSTER", "FAILOVER", "TAKEOVER");
  await cluster.promoted(index);
  return primary;
}
