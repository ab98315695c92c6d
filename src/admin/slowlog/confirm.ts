// The proxy cannot tell a slow command from those that waited behind it. The nodes can, but do not know whose it was.
import type { Redis } from "ioredis";
import type { Control } from "../../backend/control/control.ts";
import { readInfo } from "../../backend/control/info.ts";
import { includesSlot } from "../../backend/slot.ts";
import type { NodeView, ShardView } from "../../backend/topology.ts";
import type { Settings } from "../../config/parameters.ts";
import { splitStoredName } from "../../keyspace/stored-names.ts";
import { type Entry, earliestStart, type Trace, traceName } from "./entry.ts";

/** A node is asked for a few entries, and for more only if all of those are recent. */
const PAGE_SIZES = [8, 256];
/** A worker reads its clock once in a turn, so a reply can seem to have come this much earlier than it did. */
const CLOCK_SLACK_MICROS = 20_000;
const REMEMBERED_CLAIMS = 4096;
/** Those whose node could not be asked get further tries, within these bounds. */
const MOST_UNDECIDED = 4096;
const UNDECIDED_MS = 60_000;
/** A worker searches each late request for each. */
const MOST_CLUES = 32;
/** A node logs at least this much of a key behind its prefix. */
const LONGEST_CLUE = 64;

export interface Suspect extends Entry {
  trace: Trace;
}

interface Logged {
  id: number;
  micros: number;
  args: string[];
}

/** A node's entries since a time on this machine's clock, oldest first. */
async function loggedSince(node: Redis, since: number): Promise<Logged[]> {
  const { server_time_usec } = await readInfo(node, "server");
  // An entry's time is rounded down to a second. Where a node does not tell the time, every entry counts.
  const earliest = Number(server_time_usec) / 1e6 - (Date.now() - since) / 1000 - 1;
  let recent: [id: number, time: number, micros: number, args: Buffer[]][] = [];
  for (const size of PAGE_SIZES) {
    const page = (await node.callBuffer("SLOWLOG", "GET", size)) as typeof recent;
    recent = page.filter(([, loggedAt]) => !(loggedAt < earliest));
    if (recent.length < size) break;
  }
  return recent
    .reverse()
    .map(([id, , micros, args]) => ({ id, micros, args: args.map((word) => word.toString("latin1")) }));
}

function claimOn({ id, runId }: NodeView, logged: Logged): string {
  return `${id} ${runId} ${logged.id}`;
}

/** The start of its first argument, as the client wrote it. A script's name and a cursor are the proxy's own. */
function clueTo({ args: [name, first = ""] }: Logged): string {
  if (/^(eval|fcall|scan)$/.test(traceName(name))) return "";
  return (splitStoredName(first)?.key ?? first).slice(0, LONGEST_CLUE);
}

function isSubsequence(pattern: string[], words: string[]): boolean {
  return words.reduce((found, word) => found + Number(word === pattern[found]), 0) === pattern.length;
}

/** The length of the longest pattern that the arguments match, or -1. */
function likeness({ patterns, exact }: Trace, words: string[]): number {
  const matching = patterns.filter((pattern) => (exact ? Bun.deepEquals : isSubsequence)(pattern, words));
  return Math.max(-1, ...matching.map(({ length }) => length));
}

/** Among equals, the one whose time in the proxy is closest to the node's. */
function senderOf({ micros, args: [, ...words] }: Logged, suspects: Suspect[]): Suspect | undefined {
  const fitting = suspects
    .filter(({ cost }) => 2 * cost >= micros && cost + CLOCK_SLACK_MICROS >= micros)
    .map((suspect) => ({ suspect, score: likeness(suspect.trace, words), gap: Math.abs(suspect.cost - micros) }))
    .filter(({ score }) => score >= 0);
  return fitting.sort((a, b) => b.score - a.score || a.gap - b.gap)[0]?.suspect;
}

/** Gives each entry of the nodes' slow logs to at most one command of this proxy's clients. */
export class Confirmer {
  readonly #claimed = new Set<string>();
  #undecided: Suspect[] = [];

  constructor(
    readonly backend: { control: Control },
    readonly settings: Settings,
  ) {}

  /** Those that a node found slow, each with the node's time, or with the sum for its parts. */
  async confirm(fresh: Suspect[]): Promise<Entry[]> {
    const suspects = this.#undecided.filter(({ at }) => at > Date.now() - UNDECIDED_MS).concat(fresh);
    const places = this.#placesOf(suspects);
    const since = earliestStart(suspects);
    const logs = await Promise.all(
      places.map(({ node }) => loggedSince(this.backend.control.connection(node), since).catch(() => null)),
    );
    const ran = new Map<Suspect, number>();
    const isOpen = (suspect: Suspect): boolean => suspect.trace.slots.length > 1 || !ran.has(suspect);
    for (const [at, { node, there }] of places.entries()) {
      const byName = Map.groupBy(there, ({ trace }) => trace.name);
      for (const logged of logs[at] ?? []) {
        const claim = claimOn(node, logged);
        if (this.#claimed.has(claim)) continue;
        const sender = senderOf(logged, byName.get(traceName(logged.args[0]))?.filter(isOpen) ?? []);
        if (sender === undefined) continue;
        ran.set(sender, (ran.get(sender) ?? 0) + logged.micros);
        this.#remember(claim);
      }
    }
    const unasked = new Set(places.flatMap(({ there }, at) => (logs[at] === null ? there : [])));
    this.#undecided = [...unasked.difference(ran)].slice(0, MOST_UNDECIDED);
    return Array.from(ran, ([suspect, cost]) => ({ ...suspect, cost }));
  }

  /** See `cluesToSlow`. */
  async cluesSince(since: number): Promise<string[]> {
    const nodes = this.backend.control.topology.shards.flatMap((shard) => [
      ...(shard.available ? [shard.primary] : []),
      ...this.#readersOf(shard),
    ]);
    const cluesOn = async (node: NodeView): Promise<string[]> => {
      const entries = await loggedSince(this.backend.control.connection(node), since);
      return entries.filter((logged) => !this.#claimed.has(claimOn(node, logged))).map(clueTo);
    };
    const clues = new Set((await Promise.all(nodes.map((node) => cluesOn(node).catch(() => [""])))).flat());
    return clues.size > MOST_CLUES ? [""] : [...clues];
  }

  #readersOf({ replicas }: ShardView): NodeView[] {
    const { read_write_splitting, readonly_lua_route_ronode_enable } = this.settings;
    return replicas.filter(
      ({ state }) => (read_write_splitting || readonly_lua_route_ronode_enable) && state !== "down",
    );
  }

  /** The nodes that may have run any of them. A replica also logs the writes that it replicates. */
  #placesOf(suspects: Suspect[]): { node: NodeView; there: Suspect[] }[] {
    const places = this.backend.control.topology.shards.flatMap((shard) => {
      const { primary, available, slots: owned } = shard;
      const there = suspects.filter(
        ({ trace: { slots } }) => slots.length === 0 || slots.some((slot) => includesSlot(owned, slot)),
      );
      const reads = there.filter(({ trace }) => !trace.writes || /^(eval|fcall)$/.test(trace.name));
      const readers = this.#readersOf(shard);
      return [{ node: primary, there: available ? there : [] }, ...readers.map((node) => ({ node, there: reads }))];
    });
    return places.filter(({ there }) => there.length > 0);
  }

  #remember(claim: string): void {
    this.#claimed.add(claim);
    if (this.#claimed.size > REMEMBERED_CLAIMS) this.#claimed.delete(this.#claimed.values().next().value as string);
  }
}
