/** The lines of a table, with two spaces between its columns. */
export function columns(rows: string[][], rightAligned: (column: number) => boolean = () => false): string[] {
  const widths = (rows[0] ?? []).map((_, column) =>
    rows.reduce((widest, row) => Math.max(widest, Bun.stringWidth(row[column])), 0),
  );
  const padded = (cell: string, column: number): string => {
    const gap = " ".repeat(widths[column] - Bun.stringWidth(cell));
    return rightAligned(column) ? gap + cell : cell + gap;
  };
  return rows.map((row) => row.map(padded).join("  ").trimEnd());
}
