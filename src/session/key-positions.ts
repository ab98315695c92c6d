import type { Frame } from "../resp/frame.ts";
import { parseInteger } from "../resp/request-reader.ts";
import { untilZero } from "./c-strings.ts";
import type { CommandSpec, KeySpec } from "./command-spec.ts";

type Finder = (frame: Frame) => number[];

/** Case-insensitive, and cheap also when the argument is a large value. */
export function isWord(argument: string | undefined, lowerCaseWord: string): boolean {
  return argument?.length === lowerCaseWord.length && argument.toLowerCase() === lowerCaseWord;
}

/** Whether Redis takes the argument for this option. It compares only up to a zero byte, and would then find other keys. */
export function spells({ bytes, offsets }: Frame, index: number, lowerCaseWord: string): boolean {
  const start = offsets[2 * index];
  const end = start + lowerCaseWord.length;
  const fits = offsets[2 * index + 1] === end || (offsets[2 * index + 1] > end && bytes[end] === 0);
  return fits && bytes.toString("latin1", start, end).toLowerCase() === lowerCaseWord;
}

function span(first: number, last: number, step: number): number[] {
  const indexes: number[] = [];
  for (let index = first; index <= last; index += step) indexes.push(index);
  return indexes;
}

function startOf({ index, keyword }: KeySpec, frame: Frame): number {
  if (keyword === null) return index;
  const step = index < 0 ? -1 : 1;
  for (let at = index < 0 ? frame.count + index : index; at > 0 && at < frame.count; at += step) {
    if (spells(frame, at, keyword)) return at + 1;
  }
  return frame.count;
}

/** Arguments that do not fit the specification give no keys: the backend then refuses the command in its own words. */
function bySpec(spec: KeySpec, frame: Frame): number[] {
  const start = startOf(spec, frame);
  if (start >= frame.count) return [];
  if (spec.range !== null) {
    const { last, step, limit } = spec.range;
    const end = limit > 1 ? start + Math.floor((frame.count - start) / limit) : frame.count;
    return span(start, Math.min(last >= 0 ? start + last : end + last, frame.count - 1), step);
  }
  const { countAt, first, step } = spec.counted as NonNullable<KeySpec["counted"]>;
  const count = start + countAt < frame.count ? parseInteger(frame.argument(start + countAt)) : null;
  const last = start + first + ((count ?? 0) - 1) * step;
  return last < frame.count ? span(start + first, last, step) : [];
}

/** Walks options as the command does, since a value may spell a keyword and a keyword may come twice. */
function withStore(firstOption: number, valueCounts: Record<string, number>): Finder {
  const counts = new Map(Object.entries(valueCounts));
  return (frame) => {
    const indexes = [1];
    for (let at = firstOption; at < frame.count - 1; at++) {
      const option = untilZero(frame.argument(at)).toLowerCase();
      if (option === "store" || option === "storedist") indexes.push(++at);
      else at += counts.get(option) ?? 0;
    }
    return indexes;
  };
}

function streams(frame: Frame): number[] {
  for (let at = 1; at < frame.count; at++) {
    if (spells(frame, at, "streams")) {
      const rest = frame.count - at - 1;
      return rest % 2 === 0 ? span(at + 1, at + rest / 2, 1) : [];
    }
    if (spells(frame, at, "group")) at += 2;
  }
  return [];
}

function migrated(frame: Frame): number[] {
  for (let at = 6; at < frame.count; at++) {
    if (spells(frame, at, "keys")) return frame.argument(3) === "" ? span(at + 1, frame.count - 1, 1) : [];
    at += spells(frame, at, "auth") ? 1 : spells(frame, at, "auth2") ? 2 : 0;
  }
  return [3];
}

const sortKeys = withStore(2, { by: 1, get: 1, limit: 2 });

/** Commands whose specifications are incomplete, or find the wrong word. */
const BY_HAND = new Map<string, Finder>([
  ["sort", sortKeys],
  ["sort_ro", () => [1]],
  ["georadius", withStore(6, { count: 1 })],
  ["georadiusbymember", withStore(5, { count: 1 })],
  ["migrate", migrated],
  ["xread", streams],
  ["xreadgroup", streams],
]);

export function hasOneKey({ keys }: CommandSpec): boolean {
  return keys.length === 1 && keys[0].range?.last === 0;
}

export function keysAreKnown(spec: CommandSpec): boolean {
  return spec.keysKnown || BY_HAND.has(spec.name);
}

/** The first key, the last (from the end if negative) and the step, for a command whose keys are always one range. */
export function plainRangeOf({ name, keys }: CommandSpec): [number, number, number] | null {
  if (keys.length === 0 || BY_HAND.has(name)) return null;
  const first = keys[0].index;
  const { index, range } = keys[keys.length - 1];
  // As in RENAME and SUNIONSTORE, single keys may come straight before the range.
  const adjoins = (spec: KeySpec, at: number): boolean =>
    spec.keyword === null && spec.index === first + at && (at === keys.length - 1 || spec.range?.last === 0);
  if (!keys.every(adjoins) || range === null || range.limit > 1 || (keys.length > 1 && range.step !== 1)) return null;
  return [first, range.last < 0 ? range.last : index + range.last, range.step];
}

/** The place of the count, for a command whose keys always come straight behind one. Else 0. */
export function plainCountOf({ keys }: CommandSpec): number {
  const [{ index, keyword, counted } = { index: 0, keyword: null, counted: null }] = keys;
  const isPlain = keys.length === 1 && keyword === null && counted?.step === 1 && counted.first === counted.countAt + 1;
  return isPlain ? index + counted.countAt : 0;
}

/** The indexes of the arguments that are keys, in rising order. */
export function keyPositions(spec: CommandSpec, frame: Frame): number[] {
  const byHand = BY_HAND.get(spec.name);
  if (byHand !== undefined) return byHand(frame);
  if (spec.keys.length === 1) return bySpec(spec.keys[0], frame);
  return [...new Set(spec.keys.flatMap((keySpec) => bySpec(keySpec, frame)))].sort((a, b) => a - b);
}

/** The index of a count of keys that the command will refuse, or -1. */
export function badCountAt({ keys }: CommandSpec, frame: Frame): number {
  for (const spec of keys) {
    if (spec.counted === null) continue;
    const at = startOf(spec, frame) + spec.counted.countAt;
    if (at < frame.count && frame.argument(at) !== "0" && bySpec(spec, frame).length === 0) return at;
  }
  return -1;
}
