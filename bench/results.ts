import { median } from "./statistics.ts";

/** What a run writes with `--json`. */
export interface Run {
  machine: Record<string, string>;
  method: { shrink: number };
  rows: RowResult[];
}

export interface RowResult extends Measured {
  suite: string;
  id: string;
  title: string;
  /** Of each sample. */
  seconds: number;
  error?: string;
}

export interface Measured {
  /** Ratios are to the first. */
  contenders?: Figures[];
  /** The ratio that Slotless should reach. */
  target?: number;
  /** What the shards may spend behind Slotless, as a ratio to the first contender's. */
  shardTarget?: number;
  findings?: Finding[];
}

export interface Figures {
  name: string;
  medians: Sample;
  /** Of requests per proxy CPU-second, over the rounds. */
  ratio?: { median: number; lowest: number; highest: number };
  samples: Sample[];
}

export interface Sample {
  perCpuSecond?: number;
  peakMegabytes?: number;
  /** Of the proxy's CPU time. See `cpuProfile`. */
  kernelShare?: number;
  engineShare?: number;
  throughput: number;
  p50Ms: number;
  p99Ms: number;
  shardCpuMicroseconds: number;
  /** Reads that the nodes served, as a share of those that clients sent. */
  shardReadShare?: number;
  hottestNodeReadShare?: number;
}

export interface Finding {
  what: string;
  value: number;
  unit?: string;
  atLeast?: number;
  atMost?: number;
}

export const SLOTLESS = "Slotless";
export const TWEMPROXY = "twemproxy";
export const DIRECT = "direct";
export const STANDALONE = "standalone";

/** One ratio for each round, so that a machine whose speed drifts moves both sides alike. */
export function ratios(samples: Sample[], baseline: Sample[], measure: keyof Sample): number[] {
  return samples.map((sample, round) => Number(sample[measure]) / Number(baseline[round][measure]));
}

/** How one contender did against its row's first. */
export interface Standing {
  row: RowResult;
  figures: Figures;
  against: string;
  ratio: NonNullable<Figures["ratio"]>;
  /** The shards' CPU behind it, to theirs behind the other proxy or to the standalone's. */
  shardRatio?: number;
}

/** Below this, the shards only kept house: the proxies answered by themselves. */
const IDLE_SHARD_MICROSECONDS = 0.05;

/** The worst first. */
export function standings(rows: RowResult[]): Standing[] {
  const all = rows.flatMap((row) => {
    const [baseline, ...others] = row.contenders ?? [];
    return others.flatMap((figures) => {
      const { ratio, samples, medians } = figures;
      const shardsWork =
        Math.min(medians.shardCpuMicroseconds, baseline.medians.shardCpuMicroseconds) > IDLE_SHARD_MICROSECONDS;
      const shardRatio = shardsWork ? median(ratios(samples, baseline.samples, "shardCpuMicroseconds")) : undefined;
      return ratio ? [{ row, figures, against: baseline.name, ratio, shardRatio }] : [];
    });
  });
  return all.sort((a, b) => a.ratio.median - b.ratio.median);
}
