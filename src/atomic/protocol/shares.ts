// A round's work, shared out over its nodes, and how each node stores its share before the round is decided.
import { isOutcomeUnknown, rejected, unsettled } from "../../backend/failures.ts";
import { lua } from "../../backend/lua.ts";
import { MARKER } from "../../keyspace/stored-names.ts";
import { type Argument, NO_BYTES } from "../../resp/frame.ts";
import { ErrorReply, orThrow } from "../../resp/replies.ts";
import type { BlindShare, Blinds } from "./blinds.ts";
import type { Hold } from "./hold.ts";
import type { Host, Primary } from "./host.ts";
import type { Journal } from "./journal.ts";
import recordAndPartsLua from "./lua/record-and-parts.lua" with { type: "text" };
import { NO_HOME } from "./messages.ts";
import { type Fields, partKey, type Work } from "./records.ts";
import { all, CALLS_IN_A_TURN, Interrupted, paced } from "./sending.ts";
import { requireRights, type Unit, write } from "./units.ts";

/** With no shebang, a script may write to any slot of its node. */
export const RECORD_AND_PARTS = lua(recordAndPartsLua, { MARKER });

/** A value that a step needs, and that could fail to load. It is loaded while that can still end the commit. */
export interface Scratch {
  slot: number;
  database: number;
  key: string;
  /** Makes the key. */
  command: Argument[];
  size: number;
}

/** A round's writes, sorted by the way in which they are stored. */
export interface Writes {
  units: Unit[];
  blinds: Blinds;
  scratch?: Scratch[];
}

/** One node's part in a round. */
export interface Share {
  node: Primary;
  home: number;
  units: Unit[];
  blinds: BlindShare;
  scratch: Scratch[];
  work: Work;
}

interface Part {
  slot: number;
  key: string;
  bytes: Buffer;
}

interface Storing {
  /** For a home that may not have one yet. */
  intent: Fields["intent"] | undefined;
  evenIfFull: boolean;
  /** Nothing of the commit has run, so a node that could not run its share may still end it. */
  mayEnd: boolean;
}

export function sizeOf(items: { size: number }[]): number {
  return items.reduce((total, { size }) => total + size, 0);
}

/** A longer argument would make the node close a link that other clients share. */
export function requireFit({ longestArgument }: Host, args: Argument[]): void {
  if (args.every((arg) => typeof arg === "number" || arg.length <= longestArgument)) return;
  const cause = `a shard's part of the work across slots is larger than proto-max-bulk-len (${longestArgument} bytes)`;
  throw new ErrorReply(rejected(cause));
}

/** The nodes `alsoOn` get a share even if it is empty. */
export function shareOut(hold: Hold, id: string, round: number, writes: Writes, alsoOn: Primary[]): Share[] {
  const byNode = new Map<Primary, Share>();
  const shareOn = (node: Primary, slot: number): Share =>
    byNode.get(node) ??
    byNode.getOrInsertComputed(node, () => {
      const { home } = hold.sectionOn(node, slot);
      if (home === NO_HOME) throw new Interrupted(unsettled(slot));
      const work = { round, parts: [], inline: [], scratch: [] };
      return { node, home, units: [], blinds: { indexes: [], bytes: NO_BYTES }, scratch: [], work };
    });
  for (const unit of writes.units) {
    const share = shareOn(hold.keeperOf(unit.slot), unit.slot);
    share.units.push(unit);
    share.work.parts.push([unit.slot, partKey(unit.slot, id, round)]);
  }
  writes.blinds.slots.forEach((slot, at) => {
    const share = shareOn(hold.keeperOf(slot), slot);
    share.blinds.indexes.push(at);
    share.work.inline.push(slot);
  });
  for (const value of writes.scratch ?? []) {
    const share = shareOn(hold.keeperOf(value.slot), value.slot);
    share.scratch.push(value);
    share.work.scratch.push([value.slot, value.database, value.key]);
  }
  for (const node of alsoOn) shareOn(node, 0);
  return [...byNode.values()];
}

/** Rejects with an ErrorReply, once none of its calls is on its way. */
export async function storeShare(
  hold: Hold,
  journal: Journal,
  share: Share,
  blinds: Blinds,
  { intent, evenIfFull, mayEnd }: Storing,
): Promise<void> {
  const { home, units, work } = share;
  const { indexes } = share.blinds;
  const { host } = hold.gates;
  const head = JSON.stringify(work) + (indexes.length > 0 ? "\n" : "");
  const storedWork = blinds.join(head, indexes);
  share.blinds.bytes = storedWork.subarray(head.length);
  const entry = journal.entry(home, { intent }, storedWork);
  const parts = work.parts.map(([slot, key], at) => ({ slot, key, bytes: Buffer.concat(units[at].commands) }));
  requireFit(host, [...entry, ...parts.map(({ bytes }) => bytes)]);
  const stored = storeKeys(hold, share, entry, parts, evenIfFull);
  if (host.restricted && units.length + indexes.length > 0) {
    const commands = [...units.flatMap((unit) => unit.commands), ...indexes.map((at) => blinds.commandAt(at))];
    await all([stored, requireRights(hold, home, commands)]);
  } else {
    await stored;
  }
  // A write that changes nothing, and that a node refuses if the parts themselves have filled it.
  const tight = mayEnd ? parts.find((_, at) => units[at].needsRoom) : undefined;
  if (tight) await write(hold, tight.slot, ["SET", tight.key, "", "NX"], false);
}

/** No key is stored before the record that leads to it, which is the HSET `entry`. */
async function storeKeys(
  hold: Hold,
  { home, units, scratch }: Share,
  entry: Argument[],
  parts: Part[],
  evenIfFull: boolean,
): Promise<void> {
  const { host } = hold.gates;
  const fitsOneCall = parts.length > 0 && parts.length <= CALLS_IN_A_TURN && host.allowanceMs(sizeOf(units)) === 0;
  const hasParts = fitsOneCall && (await storeInOneCall(hold, home, entry, parts));
  if (!hasParts) await write(hold, home, entry, evenIfFull, { settledOnly: true });
  await all([
    ...paced(host, hasParts ? [] : parts, ({ slot, key, bytes }) =>
      write(hold, slot, ["SET", key, bytes], evenIfFull, { settledOnly: true, size: bytes.length }),
    ),
    ...scratch.map(({ slot, command, database, size }) =>
      write(hold, slot, command, evenIfFull, { settledOnly: true, database, size }),
    ),
  ]);
}

/** It saves a round trip. False if the node refused any of it. */
async function storeInOneCall(hold: Hold, home: number, entry: Argument[], parts: Part[]): Promise<boolean> {
  const [, records, ...fields] = entry;
  const pairs = parts.flatMap(({ key, bytes }) => [key, bytes]);
  const commands = [["EVAL", RECORD_AND_PARTS, 1, records, fields.length, ...fields, ...pairs]];
  const reply = await hold.send(home, { commands, settledOnly: true });
  if (isOutcomeUnknown(reply)) orThrow(reply);
  return !reply.isError;
}
