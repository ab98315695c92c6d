// The main thread of a running proxy: it learns the backend, starts the workers and keeps them informed.
import { readFileSync } from "node:fs";
import { Control } from "../backend/control/control.ts";
import { addressOf } from "../backend/topology.ts";
import { serveRanking } from "../cache/hot-ranking.ts";
import { allocateCacheMemory } from "../cache/query-cache.ts";
import { type CommandSpec, parseCommandSpec } from "../commands/command-spec.ts";
import { changeSettings, settingsChanged } from "../config/changes.ts";
import type { Settings } from "../config/parameters.ts";
import { backendTls, listenerTls } from "../config/tls.ts";
import { RecordKeeper } from "../keyspace/record-keeper.ts";
import { noteDatabase, recordChanged, refreshRecord } from "../keyspace/record-view.ts";
import { serveMetrics } from "../metrics/endpoint.ts";
import { log, throttled } from "../metrics/log.ts";
import type { Value } from "../resp/reply.ts";
import { Status } from "./status.ts";
import { Supervisor } from "./supervisor.ts";
import { askStart, drain, refreshTopology, topologyChanged } from "./worker-topics.ts";

/** Workers share the port, and so would a second process, in silence. Binding it to find out would drop a client. */
async function requireFreePort({ bind, port }: Settings): Promise<void> {
  if (port === 0) return;
  const socket = await Bun.connect({ hostname: bind, port, socket: { data() {} } }).catch(() => null);
  socket?.terminate();
  if (socket !== null) throw new Error(`cannot listen: port ${port} is already in use on ${bind}`);
}

/** Port 0 would give each worker a different one. */
function pickPort(hostname: string): number {
  using listener = Bun.listen({ hostname, port: 0, socket: { data() {} } });
  return listener.port;
}

/** At the open-file limit new clients hang with no event. Each client may also need a backend link of its own. */
function clientCeiling(): number {
  if (process.platform !== "linux") return Number.POSITIVE_INFINITY;
  const openFiles = Number(/^Max open files +(\d+)/m.exec(readFileSync("/proc/self/limits", "utf8"))?.[1]);
  return openFiles - Math.min(Math.floor(openFiles / 4), 1024);
}

async function readCommands(control: Control, signal: AbortSignal): Promise<CommandSpec[]> {
  for (;;) {
    for (const { primary } of control.topology.shards) {
      signal.throwIfAborted();
      try {
        return ((await control.connection(primary).call("COMMAND")) as Value[]).map(parseCommandSpec);
      } catch (cause) {
        if (!throttled("command list", 5000)) log.warn(`cannot read the list of commands: ${(cause as Error).message}`);
      }
    }
    await Bun.sleep(200);
    await control.refresh();
  }
}

/** Resolves once it listens. `stopped` resolves after SIGINT or SIGTERM, when the requests in flight are answered. */
export async function serve(load: () => Settings): Promise<{ port: number; stopped: Promise<void> }> {
  const settings = load();
  const stopping = new AbortController();
  const { signal } = stopping;
  const signalled = new Promise((resolve) => signal.addEventListener("abort", resolve));
  for (const name of ["SIGINT", "SIGTERM"]) process.on(name, () => stopping.abort(new Error(`stopped by ${name}`)));
  await requireFreePort(settings);
  const status = new Status(settings, signal);
  if (settings.metrics_port !== 0) serveMetrics(settings.metrics_bind, settings.metrics_port, status);

  const control = await Control.connect(settings, { wait: true, signal });
  const commands = await readCommands(control, signal);
  control.watch((topology) => void topologyChanged.askWorkers(topology));
  const keeper = await RecordKeeper.open(control, settings, { signal });
  keeper.watch((state) => void recordChanged.askWorkers(state));

  const admission = { lastClientId: new BigInt64Array(new SharedArrayBuffer(8)), clientCeiling: clientCeiling() };
  const fixed = {
    startedAt: status.startedAt,
    commands,
    admission,
    counters: status.counterMemory,
    cacheMemory: allocateCacheMemory(),
    listenerTls: listenerTls(settings),
    backendTls: backendTls(settings),
  };
  askStart.serve(() => {
    const { facts, topology, probeRound } = control;
    return { ...fixed, settings, facts, topology, probeRound, layout: keeper.layout, record: keeper.state };
  });
  serveRanking(settings);
  refreshTopology.serve(() => control.refresh());
  noteDatabase.serve((database) => keeper.note(database));
  refreshRecord.serve(() => keeper.refresh());
  changeSettings.serve(async (changes) => {
    Object.assign(settings, changes);
    log.level = settings.log_level;
    await settingsChanged.askWorkers(changes);
  });

  await requireFreePort(settings);
  settings.port ||= pickPort(settings.bind);
  const supervisor = new Supervisor(settings.workers);
  status.running = { control, keeper, supervisor, commands };
  await supervisor.start();
  const { cluster, shards } = control.topology;
  log.info(
    {
      address: addressOf({ host: settings.bind, port: settings.port }),
      workers: settings.workers,
      shards: shards.length,
    },
    `ready, in front of ${cluster ? "a cluster" : "a standalone server"}`,
  );

  const stopped = signalled.then(async () => {
    log.info("stopping: answering the requests in flight");
    supervisor.stop();
    await Promise.race([drain.askWorkers(), Bun.sleep(settings.shutdown_timeout)]);
    keeper.close();
    control.close();
  });
  return { port: settings.port, stopped };
}
