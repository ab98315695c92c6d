// What to subscribe to on the backend for one subscription of a client. Its own name always comes first, so that the
// node counts it. Taps follow: the proxy's own subscriptions, for notifications that nodes send under other names.

import { escapeGlob, literalHead } from "../../keyspace/glob.ts";
import type { Mapping } from "../../keyspace/mapping.ts";
import { MARKER } from "../../keyspace/stored-names.ts";
import { GlobHead } from "./glob-head.ts";
import { carriesNotifications, headOf, type Space, splitChannel } from "./notifications.ts";
import { EVERYWHERE, type Kind, type Source, sourceOf } from "./source.ts";

/** A node cannot list its patterns, so each tap that is one comes with a channel that names it, for any proxy to see. */
export const TAP_LABEL = `${MARKER}tap:`;
/** Matches one underscore, spelt so that a tap is never the same pattern as a client's. */
const UNDERSCORE = "[_-__-_]";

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
  const reader = new GlobHead(pattern);
  const { native, databases } = mapping.layout;
  const inFirst = reader.offsetsAfter(headOf(space, 0));
  const databasesAt = new Map<number, number[]>();
  for (let database = 0; database < databases; database++) {
    for (const at of reader.offsetsAfter(headOf(space, database))) {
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
export function homeSlot(mapping: Mapping, kind: Kind, channel: string): number {
  return kind === "sharded" ? mapping.slotOfStored(channel) : mapping.slotOfChannel(channel);
}

export function sourcesFor(mapping: Mapping, kind: Kind, name: string): Source[] {
  const everywhere = kind === "pattern" || (kind === "channel" && carriesNotifications(mapping, name));
  const own = sourceOf(kind, name, everywhere ? EVERYWHERE : homeSlot(mapping, kind, name));
  if (kind === "sharded") return [own];
  if (kind === "channel") return [own, ...channelTaps(mapping, name)];
  const taps = [...patternTaps(mapping, name, "keyspace"), ...patternTaps(mapping, name, "keyevent")];
  return [own, ...taps.flatMap(patternTap)];
}
