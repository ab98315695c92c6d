import { Command } from "commander";
import { type RowResult, type Run, SLOTLESS, TWEMPROXY } from "./results.ts";

const HEADLINE_ROWS = ["get", "get-pipelined", "mget-10", "mget-100", "get-16k", "get-1m"];

const WIDTH = 720;
const PLOT_LEFT = 140;
const PLOT_WIDTH = 520;
const PLOT_TOP = 78;
const BAR = 17;
const BAR_GAP = 3;
const GROUP_GAP = 16;

// The image has no background and cannot know the page's, so every colour is a mid tone that shows on white and black.
const INK = "#767c85";
const SERIES_COLOURS = ["#2f81f7", "#c9842b", "#3a9d68", "#a371f7"];

function text(x: number, y: number, content: string, attributes = ""): string {
  return `<text x="${x.toFixed(1)}" y="${y}" ${attributes}>${Bun.escapeHTML(content)}</text>`;
}

function ratioOf(row: RowResult, name: string): number {
  const ratio = row.contenders?.find((contender) => contender.name === name)?.ratio;
  if (!ratio) throw new Error(`the row ${row.id} has no ratio for ${name}`);
  return ratio.median;
}

function headlineRows(run: Run): RowResult[] {
  return HEADLINE_ROWS.map((id) => {
    const row = run.rows.find((candidate) => candidate.id === id);
    if (row?.contenders?.[0].name !== TWEMPROXY) throw new Error(`the run has no row ${id} measured beside twemproxy`);
    return row;
  });
}

function legend(names: string[]): string[] {
  let x = PLOT_LEFT;
  return names.map((name, series) => {
    const swatch = `<rect x="${x}" y="39" width="12" height="12" rx="2" fill="${SERIES_COLOURS[series]}"/>`;
    const label = text(x + 18, 50, name);
    x += 40 + name.length * 8;
    return swatch + label;
  });
}

function chart(run: Run): string {
  const rows = headlineRows(run);
  const names = (rows[0].contenders ?? []).filter(({ name, ratio }) => ratio && name !== TWEMPROXY).map((c) => c.name);
  if (names.length === 0 || names.length > SERIES_COLOURS.length) {
    throw new Error(`a chart needs 1 to ${SERIES_COLOURS.length} proxies besides twemproxy`);
  }
  const largest = Math.max(1.25, ...rows.flatMap((row) => names.map((name) => ratioOf(row, name))));
  const xOf = (ratio: number) => PLOT_LEFT + (ratio / largest) * PLOT_WIDTH;
  const barsHeight = names.length * (BAR + BAR_GAP) - BAR_GAP;
  const bottom = PLOT_TOP + rows.length * (barsHeight + GROUP_GAP) - GROUP_GAP;

  const groups = rows.flatMap((row, index) => {
    const top = PLOT_TOP + index * (barsHeight + GROUP_GAP);
    const bars = names.map((name, series) => {
      const ratio = ratioOf(row, name);
      const y = top + series * (BAR + BAR_GAP);
      const fill = `fill="${SERIES_COLOURS[series]}"`;
      const end = xOf(ratio);
      // A label that the line at 1 would cross goes past it.
      const labelX = (end < xOf(1) && end > xOf(1) - 52 ? xOf(1) : end) + 6;
      const bar = `<rect x="${PLOT_LEFT}" y="${y}" width="${(end - PLOT_LEFT).toFixed(1)}" height="${BAR}" rx="2" ${fill}/>`;
      return bar + text(labelX, y + 13, `${ratio.toFixed(2)}×`, name === SLOTLESS ? `${fill} font-weight="600"` : fill);
    });
    return [text(PLOT_LEFT - 10, top + barsHeight / 2 + 4.5, row.title, 'text-anchor="end"'), ...bars];
  });

  const title = "Requests per proxy CPU-second, relative to twemproxy";
  const height = bottom + 36;
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${WIDTH}" height="${height}" viewBox="0 0 ${WIDTH} ${height}" role="img" font-family="system-ui, sans-serif" font-size="13" fill="${INK}">`,
    `<title>${title}</title>`,
    text(PLOT_LEFT, 24, title, 'font-size="16" font-weight="600"'),
    ...legend(names),
    ...groups,
    `<path d="M${xOf(1).toFixed(1)} ${PLOT_TOP - 10}V${bottom + 10}" stroke="${INK}" stroke-width="1.5" stroke-dasharray="4 3"/>`,
    text(xOf(1), bottom + 26, "twemproxy = 1", 'text-anchor="middle"'),
    "</svg>\n",
  ].join("\n");
}

const program: Command = new Command("bun bench/chart.ts")
  .argument("<json>", "the file that the main suite wrote with --json")
  .argument("[svg]", "the file to write", "docs/benchmark.svg")
  .parse();
const [input, output] = program.processedArgs;
try {
  await Bun.write(output, chart(await Bun.file(input).json()));
} catch (error) {
  program.error(`${input}: ${(error as Error).message}`);
}
