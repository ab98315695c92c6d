// The backend judges every timeout, so its errors are Redis's own. These only read and write one that it accepts.

export type Unit = "seconds" | "milliseconds";

/** Where a blocking command has its timeout. */
export interface TimeoutArgument {
  index: number;
  unit: Unit;
}

/** C's notation, which also has hexadecimal fractions. */
function parseFloating(text: string): number {
  const hex = /^([+-]?)0x([\da-f]*)\.?([\da-f]*)(?:p([+-]?\d+))?$/i.exec(text);
  if (hex === null) return Number(text);
  const [, sign, whole, fraction, exponent = "0"] = hex;
  return Number.parseInt(sign + whole + fraction, 16) * 2 ** (Number(exponent) - 4 * fraction.length);
}

/** Zero means for ever. */
export function millisecondsOf(args: string[], { index, unit }: TimeoutArgument): number {
  const milliseconds = unit === "seconds" ? Math.ceil(parseFloating(args[index]) * 1000) : Number(args[index]);
  return milliseconds > 0 ? milliseconds : Number.POSITIVE_INFINITY;
}

export function withTimeout(args: string[], { index, unit }: TimeoutArgument, milliseconds: number): string[] {
  const whole = milliseconds > Number.MAX_SAFE_INTEGER ? 0 : Math.max(1, Math.ceil(milliseconds));
  return args.with(index, String(unit === "seconds" ? whole / 1000 : whole));
}
