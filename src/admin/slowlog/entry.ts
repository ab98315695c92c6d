// What workers tell the main thread, which keeps the logs.
import type { LogName } from "../../backend/node-limits.ts";
import type { Frame } from "../../resp/frame.ts";
import { Topic } from "../../threads/topic.ts";

const MOST_ARGUMENTS = 32;
const LONGEST_ARGUMENT = 128;

export interface Entry {
  /** When it was answered, in milliseconds since the Unix epoch. */
  at: number;
  /** Microseconds, or bytes. */
  cost: number;
  args: string[];
  address: string;
  clientName: string;
}

/** How a node's slow log would show the command, if it took long to run and did not only wait behind another. */
export interface Trace {
  /** As `traceName` gives it. */
  name: string;
  /** The arguments behind the name match one of these: exactly, or else as a subsequence. */
  patterns: string[][];
  exact: boolean;
  /** Empty when any shard may have run it. */
  slots: number[];
  writes: boolean;
}

/** With a trace, the entry counts only if a node confirms it. */
export interface Candidate extends Entry {
  trace: Trace | null;
}

export type Handover = Record<LogName, { length: number; candidates: Candidate[] }>;

export const handOver = new Topic<void, Handover>("logs.hand-over");
/** Each of these is answered once all workers' candidates so far have been judged. */
export const updateLogs = new Topic<void, void>("logs.update");
/**
 * For each slow command that a node has logged since a time in milliseconds since the Unix epoch, and that is still to be
 * accounted for: a text that its client's request contains. The empty one stands for what cannot be told.
 */
export const cluesToSlow = new Topic<number, string[]>("logs.clues-to-slow");
export const readLog = new Topic<{ name: LogName; count: number }, (Entry & { id: number })[]>("logs.read");
export const countLog = new Topic<LogName, number>("logs.count");
export const resetLog = new Topic<LogName, void>("logs.reset");

/** One name for the commands that a node may be sent in each other's place. */
export function traceName(command: string): string {
  return command
    .toLowerCase()
    .replace(/\|.*/, "")
    .replace(/^m(get|set)$/, "$1")
    .replace(/^(eval|fcall)(sha)?(_ro)?$/, "$1");
}

/** When the earliest of these late commands began, as `at` counts. */
export function earliestStart(late: Pick<Entry, "at" | "cost">[]): number {
  return late.reduce((earliest, { at, cost }) => Math.min(earliest, at - cost / 1000), Date.now());
}

/** As Redis logs an argument. `length` is the whole one's, where `start` is only a part. */
export function shortened(start: string, length = start.length): string {
  const more = length - LONGEST_ARGUMENT;
  return more > 0 ? `${start.slice(0, LONGEST_ARGUMENT)}... (${more} more bytes)` : start;
}

/** As Redis logs a list of `count` arguments. */
export function firstArguments(count: number, argumentAt: (at: number) => string): string[] {
  const shown = count > MOST_ARGUMENTS ? MOST_ARGUMENTS - 1 : count;
  const args = Array.from({ length: shown }, (_, at) => argumentAt(at));
  return shown < count ? [...args, `... (${count - shown} more arguments)`] : args;
}

export function shortArgument({ bytes, offsets }: Frame, at: number): string {
  const [start, end] = [offsets[2 * at], offsets[2 * at + 1]];
  return shortened(bytes.toString("latin1", start, Math.min(end, start + LONGEST_ARGUMENT)), end - start);
}
