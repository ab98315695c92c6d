import { Control } from "../../src/backend/control/control.ts";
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

/** The node stops listening to its peers but still serves clients, as behind a partition. Its replica takes over. */
export async function isolatePrimary(cluster, index) {
  const { primary, replicas } = cluster.shards[index];
  for (const node of cluster.nodes) if (node !== primary) await primary.call("CLUSTER", "FORGET", await node.id());
  await replicas[0].call("CLUSTER", "FAILOVER", "TAKEOVER");
  await cluster.promoted(index);
  return primary;
}
