import { type Figures, type Finding, type RowResult, type Run, SLOTLESS, standings } from "./results.ts";
import { sum } from "./statistics.ts";

function figure(value: number | undefined): string {
  if (value === undefined) return "";
  const digits = Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en-US", digits);
}

/** No median, since the kernel's time in one sample is known only coarsely. */
function meanPercent(shares: number[]): string {
  return `${Math.max(0, Math.round((100 * sum(shares)) / shares.length))}%`;
}

function verdict({ value, atLeast, atMost }: Omit<Finding, "what">): string {
  if (atLeast !== undefined) return `≥ ${atLeast} ${value >= atLeast ? "met" : "MISSED"}`;
  if (atMost !== undefined) return `≤ ${atMost} ${value <= atMost ? "met" : "MISSED"}`;
  return "";
}

/** The first two columns are names and the rest are figures. */
function table(header: string[], body: string[][], markdown: boolean): string[] {
  if (body.length === 0) return [];
  const lines = [header, ...body];
  if (markdown) {
    const escaped = lines.map((cells) => cells.map((cell) => cell.replaceAll("|", "\\|")));
    const rule = header.map((_, column) => (column < 2 ? "---" : "---:"));
    return [
      escaped
        .toSpliced(1, 0, rule)
        .map((cells) => `| ${cells.join(" | ")} |`)
        .join("\n"),
    ];
  }
  const widths = header.map((_, column) => Math.max(...lines.map((cells) => cells[column].length)));
  const pad = (cell: string, column: number) => cell[column < 2 ? "padEnd" : "padStart"](widths[column]);
  return [lines.map((cells) => cells.map(pad).join("  ").trimEnd()).join("\n")];
}

const CONTENDER_HEADER = [
  "Work",
  "Through",
  "Req/CPU-s",
  "Ratio",
  "Range",
  "Target",
  "Req/s",
  "p50 ms",
  "p99 ms",
  "Peak MB",
  "Shard µs/req",
];

function contenderCells({ name, medians, ratio }: Figures, target: number | undefined, isBaseline: boolean): string[] {
  return [
    name,
    figure(medians.perCpuSecond),
    ratio?.median.toFixed(2) ?? "",
    ratio && !isBaseline ? `${ratio.lowest.toFixed(2)}–${ratio.highest.toFixed(2)}` : "",
    ratio && name === SLOTLESS ? verdict({ value: ratio.median, atLeast: target }) : "",
    ...[medians.throughput, medians.p50Ms, medians.p99Ms, medians.peakMegabytes, medians.shardCpuMicroseconds].map(
      figure,
    ),
  ];
}

function findingCells(finding: Finding): string[] {
  // Three digits would round a hit rate of 99.86% up to its target.
  const value = finding.unit === "%" ? finding.value.toFixed(3) : figure(finding.value);
  return [finding.what, `${value} ${finding.unit ?? ""}`.trim(), verdict(finding)];
}

const WIDE_HEADER = [
  "Work",
  "Against",
  "Ratio",
  "Range",
  "Target",
  "Proxy µs",
  "Kernel",
  "Engine",
  "Shards µs",
  "Shards' ratio",
  "Peak MB",
];

/** One line for each row and contender, the worst ratio first. */
export function wideTable(rows: RowResult[], markdown: boolean, withTargets = true): string[] {
  const shardVerdict = (row: RowResult, value: number) =>
    withTargets ? verdict({ value, atMost: row.shardTarget }) : "";
  const lines = standings(rows).map(({ row, figures: { name, medians, samples }, against, ratio, shardRatio }) => [
    name === SLOTLESS ? row.title : `${row.title} (${name})`,
    against,
    ratio.median.toFixed(2),
    `${ratio.lowest.toFixed(2)}–${ratio.highest.toFixed(2)}`,
    verdict({ value: ratio.median, atLeast: row.target }),
    figure(1e6 / Number(medians.perCpuSecond)),
    meanPercent(samples.map(({ kernelShare = 0 }) => kernelShare)),
    meanPercent(samples.map(({ engineShare = 0 }) => engineShare)),
    figure(medians.shardCpuMicroseconds),
    `${shardRatio?.toFixed(2) ?? ""} ${shardVerdict(row, Number(shardRatio))}`.trim(),
    figure(medians.peakMegabytes),
  ]);
  const shown = (cells: string[]) => (withTargets ? cells : cells.toSpliced(WIDE_HEADER.indexOf("Target"), 1));
  return table(shown(WIDE_HEADER), lines.map(shown), markdown);
}

function suiteBlocks(rows: RowResult[], markdown: boolean): string[] {
  const titled = (row: RowResult, lines: string[][]) => lines.map((cells, i) => [i === 0 ? row.title : "", ...cells]);
  const contenders = rows.flatMap((row) =>
    titled(row, row.contenders?.map((figures, i) => contenderCells(figures, row.target, i === 0)) ?? []),
  );
  const findings = rows.flatMap((row) => titled(row, row.findings?.map(findingCells) ?? []));
  return [
    ...table(CONTENDER_HEADER, contenders, markdown),
    ...table(["Work", "Measure", "Value", "Target"], findings, markdown),
  ];
}

export function report({ machine, method, rows }: Run, markdown: boolean): string {
  const shrunk = method.shrink > 1 ? ` Sizes were divided by ${method.shrink}, so these figures are only a trial.` : "";
  const blocks = [`${Object.values(machine).join(", ")}.${shrunk}`];
  for (const [suite, members] of Map.groupBy(rows, (row) => row.suite)) {
    const rounds = members.find((row) => row.contenders)?.contenders?.[0].samples.length;
    blocks.push(
      `${markdown ? "### " : ""}Suite: ${suite}${rounds ? ` (medians of ${rounds} samples of ${members[0].seconds} s)` : ""}`,
      ...(suite === "wide" ? wideTable : suiteBlocks)(members, markdown),
      ...members.filter((row) => row.error).map((row) => `${row.title} FAILED: ${row.error}`),
    );
  }
  return blocks.join("\n\n");
}
