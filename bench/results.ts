/** What a run writes with `--json`. */
export interface Run {
  machine: Record<string, string>;
  method: { seconds: number; warmUp: number; shrink: number };
  rows: RowResult[];
}

export interface RowResult extends Measured {
  suite: string;
  id: string;
  title: string;
  error?: string;
}

export interface Measured {
  /** Ratios are to the first. */
  contenders?: Figures[];
  /** The ratio that Slotless should reach. */
  target?: number;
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
