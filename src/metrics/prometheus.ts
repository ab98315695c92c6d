// The shared counters and the backend's health as Prometheus text. Nothing here runs between scrapes.
import { type Metric, Registry } from "@prometheus-io/client";
import {
  COMMANDS_AT,
  Count,
  type Counters,
  ERROR_KINDS,
  ERRORS_AT,
  LATENCY_AT,
  LATENCY_BUCKETS,
  LATENCY_SUM_MICROS,
  MAX_SHARDS,
  MEASURES,
  SHARD_MEASURES,
  ShardCount,
  shardCell,
} from "./counters.ts";

const PREFIX = "slotless_";
const MICROS = 1e6;

export interface NodeHealth {
  address: string;
  role: "primary" | "replica";
  up: boolean;
  /** From 0 to 1. */
  weight: number;
  lagMs: number;
}

export interface Scrape {
  ready: boolean;
  version: string;
  startedAt: number;
  workers: number;
  maxClients: number;
  counters: Counters;
  /** By command id. */
  commandNames: string[];
  shards: { slots: number; nodes: NodeHealth[] }[];
}

interface Sample {
  value: number;
  labels?: Record<string, string | number>;
  metricName?: string;
}

interface Family {
  name: string;
  help: string;
  type: "counter" | "gauge" | "histogram";
  values: Sample[];
}

function family(name: string, help: string, values: Sample[] | number): Family {
  const type = name.endsWith("_total") ? "counter" : "gauge";
  return { name: PREFIX + name, help, type, values: typeof values === "number" ? [{ value: values }] : values };
}

function ofProcess({ ready, version, startedAt, workers, maxClients }: Scrape): Family[] {
  const { user, system } = process.cpuUsage();
  const standard = [
    family("cpu_seconds_total", "CPU time of all threads", (user + system) / MICROS),
    family("resident_memory_bytes", "Resident memory", process.memoryUsage.rss()),
    family("start_time_seconds", "When the process started, since the Unix epoch", startedAt / 1000),
  ];
  return [
    family("build_info", "The running release", [{ value: 1, labels: { version } }]),
    family("ready", "1 when /readyz answers 200", Number(ready)),
    family("workers", "Worker threads that listen", workers),
    family("max_clients", "The maxclients in force", maxClients),
    ...standard.map((one) => ({ ...one, name: one.name.replace(PREFIX, "process_") })),
  ];
}

function latency(counters: Counters): Family {
  const name = `${PREFIX}command_duration_seconds`;
  let count = 0;
  const values: Sample[] = Array.from({ length: LATENCY_BUCKETS }, (_, bucket) => {
    count += counters.total(LATENCY_AT + bucket);
    const le = bucket === LATENCY_BUCKETS - 1 ? "+Inf" : 2 ** bucket / MICROS;
    return { metricName: `${name}_bucket`, labels: { le }, value: count };
  });
  values.push({ metricName: `${name}_sum`, value: counters.total(LATENCY_SUM_MICROS) / MICROS });
  values.push({ metricName: `${name}_count`, value: count });
  return { name, help: "From a command's start in the proxy to its reply", type: "histogram", values };
}

function ofTraffic({ counters, commandNames }: Scrape): Family[] {
  const byLabel = (label: string, names: string[], first: number): Sample[] =>
    names.map((name, at) => ({ labels: { [label]: name }, value: counters.total(first + at) }));
  const used = byLabel("command", commandNames, COMMANDS_AT).filter(({ value }) => value > 0);
  return [
    family("commands_total", "Commands answered", used),
    family("errors_total", "Error replies, by their first word", byLabel("kind", ERROR_KINDS, ERRORS_AT)),
    latency(counters),
    ...Object.entries(Count).map(([name, cell]) =>
      family(name, MEASURES[name as keyof typeof Count].help, counters.total(cell)),
    ),
  ];
}

function ofShards({ counters, shards }: Scrape): Family[] {
  const counted = shards.slice(0, MAX_SHARDS);
  const perNode = (read: (node: NodeHealth) => number, only?: NodeHealth["role"]): Sample[] =>
    shards.flatMap(({ nodes }, shard) =>
      nodes
        .filter(({ role }) => role === (only ?? role))
        .map((node) => ({ labels: { shard, node: node.address, role: node.role }, value: read(node) })),
    );
  const slots = shards.map(({ slots: value }, shard) => ({ labels: { shard }, value }));
  const up = perNode((node) => Number(node.up));
  const weights = perNode((node) => node.weight, "replica");
  const lags = perNode((node) => node.lagMs / 1000, "replica");
  return [
    ...Object.entries(ShardCount).map(([name, count]) =>
      family(
        `shard_${name}`,
        SHARD_MEASURES[name as keyof typeof ShardCount].help,
        counted.map((_, shard) => ({ labels: { shard }, value: counters.total(shardCell(shard, count)) })),
      ),
    ),
    family("shard_slots", "Slots that the shard owns", slots),
    family("node_up", "1 when the node answers", up),
    family("replica_weight", "A replica's share of reads, where the primary's is 1", weights),
    family("replica_lag_seconds", "How far the replica is behind its primary", lags),
  ];
}

export async function renderMetrics(scrape: Scrape): Promise<Response> {
  const registry = new Registry();
  for (const one of [...ofProcess(scrape), ...ofTraffic(scrape), ...ofShards(scrape)]) {
    // The library's own Histogram takes single observations, but its registry takes whatever can `get` samples.
    registry.registerMetric({ name: one.name, get: () => one } as unknown as Metric);
  }
  return new Response(await registry.metrics(), { headers: { "content-type": registry.contentType } });
}
