import { parseInteger } from "../resp/request-reader.ts";
import type { CommandSpec, KeySpec } from "./command-spec.ts";

type Finder = (args: string[]) => number[];

/** Case-insensitive, and cheap also when the argument is a large value. */
export function isWord(argument: string | undefined, lowerCaseWord: string): boolean {
  return argument?.length === lowerCaseWord.length && argument.toLowerCase() === lowerCaseWord;
}

function span(first: number, last: number, step: number): number[] {
  const indexes: number[] = [];
  for (let index = first; index <= last; index += step) indexes.push(index);
  return indexes;
}

function startOf({ index, keyword }: KeySpec, args: string[]): number {
  if (keyword === null) return index;
  const step = index < 0 ? -1 : 1;
  for (let at = index < 0 ? args.length + index : index; at > 0 && at < args.length; at += step) {
    if (isWord(args[at], keyword)) return at + 1;
  }
  return args.length;
}

/** Arguments that do not fit the specification give no keys: the backend then refuses the command in its own words. */
function bySpec(spec: KeySpec, args: string[]): number[] {
  const start = startOf(spec, args);
  if (start >= args.length) return [];
  if (spec.range !== null) {
    const { last, step, limit } = spec.range;
    const end = limit > 1 ? start + Math.floor((args.length - start) / limit) : args.length;
    return span(start, Math.min(last >= 0 ? start + last : end + last, args.length - 1), step);
  }
  const { countAt, first, step } = spec.counted as NonNullable<KeySpec["counted"]>;
  const last = start + first + ((parseInteger(args[start + countAt] ?? "") ?? 0) - 1) * step;
  return last < args.length ? span(start + first, last, step) : [];
}

/** Walks options as the command does, since a value may spell a keyword and a keyword may come twice. */
function withStore(firstOption: number, valueCounts: Record<string, number>): Finder {
  const counts = new Map(Object.entries(valueCounts));
  return (args) => {
    const indexes = [1];
    for (let at = firstOption; at < args.length - 1; at++) {
      const option = args[at].toLowerCase();
      if (option === "store" || option === "storedist") indexes.push(++at);
      else at += counts.get(option) ?? 0;
    }
    return indexes;
  };
}

function streams(args: string[]): number[] {
  for (let at = 1; at < args.length; at++) {
    if (isWord(args[at], "streams")) {
      const rest = args.length - at - 1;
      return rest % 2 === 0 ? span(at + 1, at + rest / 2, 1) : [];
    }
    if (isWord(args[at], "group")) at += 2;
  }
  return [];
}

const sortKeys = withStore(2, { by: 1, get: 1, limit: 2 });

/** Commands whose specifications are incomplete, or find the wrong word. */
const BY_HAND = new Map<string, Finder>([
  ["sort", sortKeys],
  ["sort_ro", () => [1]],
  ["georadius", withStore(6, { count: 1 })],
  ["georadiusbymember", withStore(5, { count: 1 })],
  ["xread", streams],
  ["xreadgroup", streams],
]);

export function keysAreKnown(spec: CommandSpec): boolean {
  return spec.keysKnown || BY_HAND.has(spec.name);
}

/** The indexes of the arguments that are keys, in rising order. */
export function keyPositions(spec: CommandSpec, args: string[]): number[] {
  const byHand = BY_HAND.get(spec.name);
  if (byHand !== undefined) return byHand(args);
  if (spec.keys.length === 1) return bySpec(spec.keys[0], args);
  return [...new Set(spec.keys.flatMap((keySpec) => bySpec(keySpec, args)))].sort((a, b) => a - b);
}

/** The index of a count of keys that the command will refuse, or -1. */
export function badCountAt({ keys }: CommandSpec, args: string[]): number {
  for (const spec of keys) {
    if (spec.counted === null) continue;
    const at = startOf(spec, args) + spec.counted.countAt;
    if (at < args.length && args[at] !== "0" && bySpec(spec, args).length === 0) return at;
  }
  return -1;
}
