import { callOnce, field } from "./connection.ts";
import type { Load } from "./loads.ts";
import { cpuProfile, cpuSeconds, forgetPeak, peakMegabytes } from "./processes.ts";
import { type Figures, ratios, type Sample } from "./results.ts";
import type { Endpoint, Settings } from "./stage.ts";
import { median, sum } from "./statistics.ts";

export interface Entry {
  endpoint: Endpoint;
  load: Load;
  /** The proxy may answer reads itself. Its keys cool while the others run, so each sample gets its own warm-up. */
  cached?: boolean;
  /** It has no code to compile, so its warm-up only sizes the load. */
  native?: boolean;
  afterSample?(): Promise<unknown>;
}

/** Leaves room for a proxy's own bookkeeping reads, and for a key that an MGET happens to repeat. */
const TOLERANCE = 0.005;
const BOOKKEEPING_READS = 50;

async function counters({ backend }: Endpoint) {
  const infos = await Promise.all(backend.ports.map((port) => callOnce(port, "INFO", "stats", "persistence")));
  return {
    hits: infos.map((info) => field(info, "keyspace_hits")),
    misses: sum(infos.map((info) => field(info, "keyspace_misses"))),
    changes: sum(infos.map((info) => field(info, "rdb_changes_since_last_save"))),
  };
}

async function warmUp(load: Load, seconds: number): Promise<void> {
  const deadline = performance.now() + seconds * 1000;
  do await load(seconds / 6);
  while (performance.now() < deadline);
}

async function takeSample({ endpoint, load, cached, afterSample }: Entry, settings: Settings): Promise<Sample> {
  if (cached) await warmUp(load, settings.warmUp);
  const before = await counters(endpoint);
  forgetPeak(endpoint.pids);
  const profileBefore = cpuProfile(endpoint.pids);
  const shardCpuBefore = cpuSeconds(endpoint.backend.pids);
  const proxyCpuBefore = cpuSeconds(endpoint.pids);
  const { requests, keysRead, keysWritten, throughput, p50Ms, p99Ms } = await load(settings.seconds);
  const proxyCpu = cpuSeconds(endpoint.pids) - proxyCpuBefore;
  const shardCpu = cpuSeconds(endpoint.backend.pids) - shardCpuBefore;
  const profile = cpuProfile(endpoint.pids);
  const after = await counters(endpoint);
  await afterSample?.();

  const hits = after.hits.map((count, node) => count - before.hits[node]);
  const misses = after.misses - before.misses;
  const changes = after.changes - before.changes;
  if (keysRead > 0 && misses > BOOKKEEPING_READS + keysRead * TOLERANCE)
    throw new Error(`${misses} of ${keysRead} reads missed`);
  if (!cached && sum(hits) < keysRead * (1 - TOLERANCE)) {
    throw new Error(`the shards found ${sum(hits)} of ${keysRead} keys`);
  }
  if (changes < keysWritten) throw new Error(`the shards made ${changes} of ${keysWritten} writes`);

  const isProxy = endpoint.pids.length > 0;
  return {
    perCpuSecond: isProxy ? requests / proxyCpu : undefined,
    peakMegabytes: isProxy ? peakMegabytes(endpoint.pids) : undefined,
    kernelShare: isProxy ? (profile.kernel - profileBefore.kernel) / proxyCpu : undefined,
    engineShare: isProxy ? (profile.engine - profileBefore.engine) / proxyCpu : undefined,
    throughput,
    p50Ms,
    p99Ms,
    shardCpuMicroseconds: (shardCpu * 1e6) / requests,
    shardReadShare: keysRead > 0 ? sum(hits) / keysRead : undefined,
    hottestNodeReadShare: keysRead > 0 ? Math.max(...hits) / keysRead : undefined,
  };
}

function summarise(name: string, samples: Sample[], baseline: Sample[]): Figures {
  const medians = { ...samples[0] };
  for (const measure of Object.keys(medians) as (keyof Sample)[]) {
    if (medians[measure] !== undefined) medians[measure] = median(samples.map((sample) => Number(sample[measure])));
  }
  const each = ratios(samples, baseline, "perCpuSecond");
  const ratio = { median: median(each), lowest: Math.min(...each), highest: Math.max(...each) };
  return { name, medians, ratio: Number.isNaN(ratio.median) ? undefined : ratio, samples };
}

/** Samples the entries in turn, starting each round with the next one. Ratios are to the first entry. */
export async function compare(entries: Entry[], settings: Settings): Promise<Figures[]> {
  const samples = entries.map((): Sample[] => []);
  const blame = (entry: Entry) => (error: Error) => {
    throw new Error(`${entry.endpoint.name}: ${error.message}`);
  };
  for (const entry of entries) await warmUp(entry.load, settings.warmUp / (entry.native ? 10 : 1)).catch(blame(entry));
  for (let round = 0; round < settings.rounds; round++) {
    for (let turn = 0; turn < entries.length; turn++) {
      const index = (round + turn) % entries.length;
      samples[index].push(await takeSample(entries[index], settings).catch(blame(entries[index])));
    }
  }
  return entries.map((entry, index) => summarise(entry.endpoint.name, samples[index], samples[0]));
}
