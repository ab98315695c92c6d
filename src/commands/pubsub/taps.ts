// What to subscribe to on the backend for one subscription of a client. Its own name always comes first, so that the
// node counts it. Taps follow: the proxy's own subscriptions, for notifications that nodes send under other names.
import { compileGlob, escapeGlob, literalHead } from "../../keyspace/glob.ts";
import type { Mapping } from "../../keyspace/mapping.ts";
import { MARKER } from "../../keyspace/stored-names.ts";
import { carriesNotifications, headOf, type Space, splitChannel } from "./notifications.ts";
import { EVERYWHERE, type Kind, type Source, sourceOf } from "./source.ts";

/** A node cannot list its patterns, so each tap that is one comes with a channel that names it, for any proxy to see. */
export const TAP_LABEL = `${MARKER}tap:`;
/** Matches one underscore, spelt so that a tap is never the same pattern as a client's. */
const UNDERSCORE = "[_-__-_]";

const GLOB_STEP = /\*+|\[\^?(?:\\.|[^\]]-.|[^\]])*\]?|\\.|./gs;
/** More than a notification's head can use up, with a star before each of its characters. */
const STEPS_IN_HEAD = 64;

interface Step {
  at: number;
  /** Null for a star. */
  accepts: ((character: string) => boolean) | null;
}

/** Whether a channel or a pattern is the proxy's own. */
export function isTap(name: string): boolean {
  const split = splitChannel(name);
  if (split !== null) return split.space === "keyspace" && split.rest.startsWith(MARKER);
  return name.startsWith(TAP_LABEL) || name.startsWith(UNDERSCORE);
}

/** `pattern` starts with an underscore. */
function patternTap(pattern: string): Source[] {
  const name = UNDERSCORE + pattern.slice(1);
  return [sourceOf("pattern", name, EVERYWHERE, true), sourceOf("channel", TAP_LABEL + name, EVERYWHERE, true)];
}

function channelTaps(mapping: Mapping, channel: string): Source[] {
  const split = splitChannel(channel);
  if (split === null || split.database >= mapping.layout.databases) return [];
  const { space, database, rest } = split;
  const names = mapping.names(database);
  const stored = headOf(space, names.backendDatabase) + (space === "keyspace" ? names.stored(rest) : rest);
  if (stored === channel) return [];
  // All databases share this channel, and as a channel it would count as a client's subscription in database 0.
  return space === "keyevent" ? patternTap(escapeGlob(stored)) : [sourceOf("channel", stored, EVERYWHERE, true)];
}

/** The offsets in the pattern from which a match can go on, once it has taken in `head`. */
function offsetsAfter(steps: Step[], head: string): number[] {
  let states = [0];
  for (const character of head) {
    const next = new Set<number>();
    for (const state of states) {
      const isStar = steps[state].accepts === null;
      if (isStar) next.add(state);
      const step = isStar ? state + 1 : state;
      if (steps[step].accepts?.(character)) next.add(step + 1);
    }
    // Whatever matches from before a star also matches from that star.
    const lastStar = Math.max(0, ...[...next].filter((state) => steps[state].accepts === null));
    states = [...next].filter((state) => state >= lastStar);
  }
  return states.map((state) => steps[state].at);
}

function mayStartWith(pattern: string, text: string): boolean {
  const head = literalHead(pattern);
  return head.startsWith(text) || text.startsWith(head);
}

/** The prefixes behind which a database keeps the keys that may match. */
function prefixesFor(mapping: Mapping, database: number, keyPattern: string): string[] {
  const names = mapping.names(database);
  const pinned = names.pins.filter(({ pin }) => mayStartWith(keyPattern, pin)).map(({ prefix }) => prefix);
  const others = names.rest ?? (mayStartWith(keyPattern, MARKER) ? names.escape : []);
  return pinned.concat(others).map((prefix) => prefix.text);
}

function patternTaps(mapping: Mapping, pattern: string, space: Space): string[] {
  if (!mayStartWith(pattern, `__${space}@`)) return [];
  const steps: Step[] = pattern
    .matchAll(GLOB_STEP)
    .take(STEPS_IN_HEAD)
    .map(({ 0: text, index }) => ({ at: index, accepts: text[0] === "*" ? null : compileGlob(text) }))
    .toArray();
  steps.push({ at: pattern.length, accepts: () => false });

  const { native, databases } = mapping.layout;
  const inFirst = offsetsAfter(steps, headOf(space, 0));
  const databasesAt = new Map<number, number[]>();
  for (let database = 0; database < databases; database++) {
    for (const at of offsetsAfter(steps, headOf(space, database))) {
      // The client's own pattern hears these, if it takes the node's database and has a star for a key's prefix.
      const heard = (native || inFirst.includes(at)) && (space === "keyevent" || pattern[at] === "*");
      if (!heard) databasesAt.getOrInsert(at, []).push(database);
    }
  }
  return [...databasesAt].flatMap(([at, [database, ...others]]) => {
    const rest = pattern.slice(at);
    if (space === "keyevent") return headOf(space, 0) + rest;
    const prefixes = [database, ...others].flatMap((each) => prefixesFor(mapping, each, rest));
    if (others.length > 0 && prefixes.length > 0) return `__keyspace@*__:${MARKER}*${rest}`;
    const head = headOf(space, native ? database : 0);
    return prefixes.map((prefix) => head + escapeGlob(prefix) + rest);
  });
}

/** A sharded channel stays in its own slot, since nodes check that. */
export function slotOf(mapping: Mapping, kind: Kind, channel: string): number {
  return kind === "sharded" ? mapping.slotOfStored(channel) : mapping.slotOfChannel(channel);
}

export function sourcesFor(mapping: Mapping, kind: Kind, name: string): Source[] {
  const everywhere = kind === "pattern" || (kind === "channel" && carriesNotifications(mapping, name));
  const own = sourceOf(kind, name, everywhere ? EVERYWHERE : slotOf(mapping, kind, name));
  if (kind === "sharded") return [own];
  if (kind === "channel") return [own, ...channelTaps(mapping, name)];
  const taps = [...patternTaps(mapping, name, "keyspace"), ...patternTaps(mapping, name, "keyevent")];
  return [own, ...taps.flatMap(patternTap)];
}
