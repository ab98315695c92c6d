// The cheapest way in which one call of a script is exact: as it is, with its keys mapped on its node, or in steps.
import { isSort } from "../acl/operands.ts";
import { isUnderGate } from "../atomic/atomically.ts";
import { NO_SLOT } from "../backend/call.ts";
import { notRun } from "../backend/failures.ts";
import { slotOf } from "../backend/slot.ts";
import { pinBehind } from "../keyspace/pins.ts";
import { MARKER } from "../keyspace/stored-names.ts";
import { channelRoutingOf } from "../pubsub/index.ts";
import type { Reply } from "../resp/reply.ts";
import { lackForScriptSteps } from "../rights/index.ts";
import type { Command } from "../session/command.ts";
import type { Invocation } from "../session/invocation.ts";
import type { Reach } from "../session/policy.ts";
import { type Lists, type Name, namesOf, type Usage } from "./analysis/usage.ts";
import { escapeLua, grantsOf } from "./grants.ts";
import { NO_NAME } from "./runtime/wrap.ts";
import type { Callable } from "./source.ts";

/** A script that its text does not bind to a slot runs in steps until it has kept to that of its tag or pin so often. */
const STAYS_FOR_TRUST = 3;
const [OPEN, CLOSE] = Buffer.from("{}");
const ANY_NAME: Name = { text: "", open: true };

/** What the runtime is told, besides the facts of the database. */
export interface Mapping {
  /** A Lua pattern for keys that need only `prefix`. */
  pattern: string;
  prefix: string;
  /** Empty, or the hash tag that each stored name must have, behind `{` if the run can go on in steps and else `=`. */
  tag: string;
  /** The runtime must hold each call to the user's rules. */
  judged: boolean;
}

export interface OnNode {
  /** NO_SLOT if any node will do. */
  slot: number;
  /** Null where the script needs no runtime. */
  mapping: Mapping | null;
}

export interface InSteps {
  reach: Reach;
  /** Its route once it is trusted. */
  atHome: OnNode | null;
}

export type Route = OnNode | InSteps;

/** For a script that needs no runtime but is run by one, since its text is new. */
export const PROVEN: Mapping = { pattern: NO_NAME, prefix: "", tag: "", judged: false };

export function isOnNode(route: Route): route is OnNode {
  return "slot" in route;
}

/** Up to the end of its hash tag, if it has one. */
function throughTag(name: string): string | null {
  const open = name.indexOf("{");
  const close = open < 0 ? -1 : name.indexOf("}", open);
  return close > open + 1 ? name.slice(0, close + 1) : null;
}

function slotOfName({ names, proxy }: Invocation, { text, open }: Name): number {
  if (!proxy.facts.cluster) return 0;
  if (open && !names.settlesPrefix(text)) return NO_SLOT;
  const pinned = names.prefixOf(text)?.slot ?? NO_SLOT;
  return pinned !== NO_SLOT || (open && throughTag(text) === null) ? pinned : slotOf(text);
}

/** The shortest start of a key that decides the slot and the prefix of other names. */
function headOf({ names, proxy }: Invocation, key: string): string | null {
  const needsTag = proxy.facts.cluster && (names.rest?.slot ?? NO_SLOT) === NO_SLOT;
  const head = names.pinOf(key) ?? (needsTag ? throughTag(key) : key.slice(0, Number(names.rest === null)));
  return head !== null && names.settlesPrefix(head) && !head.startsWith(MARKER) ? head : null;
}

function mappingFor(invocation: Invocation, callable: Callable, key: string, judged: boolean): Mapping {
  const { names, proxy, session } = invocation;
  const head = headOf(invocation, key);
  const spelled = (): Command[] =>
    Array.from(callable.source.code.simple.keys(), (name) => proxy.catalog.get(name.toLowerCase()) as Command);
  const isFree = (text: string): boolean =>
    !judged || grantsOf(session)?.some((grant) => grant.allows(spelled(), [{ text, open: true }], [])) === true;
  if (head === null || !isFree(head)) return { ...PROVEN, judged };
  return { pattern: `^${escapeLua(head)}`, prefix: names.prefixOf(head)?.text ?? "", tag: "", judged };
}

/** It is taken to keep to the slot of this key, and its runtime sees to that. */
function homeAt(invocation: Invocation, callable: Callable, key: string, mayLeave: boolean): OnNode {
  const stored = invocation.names.stored(key);
  const tag = throughTag(stored)?.replace(/^[^{]*\{|\}$/g, "") ?? stored;
  const mapping = mappingFor(invocation, callable, key, !invocation.session.unrestricted);
  return { slot: slotOf(stored), mapping: { ...mapping, tag: (mayLeave ? "{" : "=") + tag } };
}

/** The keys of such a command as MOVE are not among its `keys`, nor are those that a SORT's patterns name. */
function hidesKeys({ wide, commands }: Usage): boolean {
  return wide || commands.values().some(isSort);
}

function isAllowed(
  { session }: Invocation,
  { source }: Callable,
  usage: Usage,
  keys: Name[],
  channels: Name[],
): boolean {
  const grants = grantsOf(session);
  if (grants === null) return true;
  const used = hidesKeys(usage) ? [ANY_NAME] : keys;
  return !usage.unknown && !source.asksRights && grants.some((grant) => grant.allows(usage.commands, used, channels));
}

/** For the usual call, with no string made: it needs no runtime, and runs in the slot of its declared keys. */
function isPlain({ footprint, frame, names, proxy }: Invocation, { profile, source }: Callable): boolean {
  if (
    source.quotesInErrors ||
    !profile.followsKeys ||
    footprint.slot === NO_SLOT ||
    (footprint.prefix !== null && !profile.isBlind)
  )
    return false;
  if (profile.onlyDeclared) return true;
  // The names that it builds start with its keys. A pin settles their slot and their prefix, and so does a tag if no pin can.
  if (footprint.count === 1 && (footprint.prefix?.slot ?? NO_SLOT) !== NO_SLOT)
    return names.pinEach.length === 0 || names.settlesPrefix(frame.argument(footprint.indexes[0]));
  if (names.pins.length > 0 || !proxy.facts.cluster) return false;
  for (let key = 0; key < footprint.count; key++) {
    const index = footprint.indexes[key];
    if (!hasTag(frame.bytes, frame.offsets[2 * index], frame.offsets[2 * index + 1])) return false;
  }
  return true;
}

function hasTag(bytes: Buffer, start: number, end: number): boolean {
  let open = start;
  while (open < end && bytes[open] !== OPEN) open++;
  let close = open;
  while (close < end && bytes[close] !== CLOSE) close++;
  return close < end && close > open + 1;
}

/** Whether the script finds its keys by the names that it is given, stored or not. */
function needsNoMapping(invocation: Invocation, { profile, source }: Callable, usage: Usage, used: Name[]): boolean {
  const { names, footprint, keys, proxy } = invocation;
  const isBare = ({ text, open }: Name): boolean =>
    names.prefixOf(text) === null && (!open || names.settlesPrefix(text));
  if (source.quotesInErrors) return false;
  if (usage.unknown || usage.wide || (usage.channels.length > 0 && !proxy.mapping.transparent)) return false;
  if (footprint.prefix === null && used.every(isBare)) return true;
  return profile.isBlind && keys.every(({ name }) => names.settlesPrefix(name));
}

function listsOf({ args, footprint: { count } }: Invocation): Lists {
  return { keys: args.slice(3, 3 + count), args: args.slice(3 + count) };
}

/** The keys that the text can use in this call, as far as it tells. */
export function usedNames(invocation: Invocation, callable: Callable): Name[] {
  const lists = listsOf(invocation);
  return keysOf(callable.profile.usageIn(invocation, lists), lists);
}

/** Why the record of the key mapping does not let it run, or null. Its declared keys have been checked before. */
export function conflictOverUse(invocation: Invocation, callable: Callable): Reply | null {
  const { proxy, database } = invocation;
  if (proxy.record.state.conflict === null) return null;
  const lists = listsOf(invocation);
  const usage = callable.profile.usageIn(invocation, lists);
  const where = usage.unknown || hidesKeys(usage) ? null : database;
  for (const { text, open } of where === null ? [ANY_NAME] : keysOf(usage, lists)) {
    const reason = open ? proxy.record.conflictOverStart(where, text) : proxy.record.conflictOver(database, [text]);
    if (reason !== null) return notRun(reason);
  }
  return null;
}

/** Null if it reads nothing. Otherwise the keys that it can use, with the declared ones where the text leaves doubt. */
export function knownKeysOfReader(invocation: Invocation, callable: Callable): string[] | null {
  const lists = listsOf(invocation);
  const usage = callable.profile.usageIn(invocation, lists);
  if (!usage.unknown && !usage.commands.values().some((command) => command.has("readonly"))) return null;
  const used = keysOf(usage, lists);
  const known = used.filter(({ open }) => !open).map(({ text }) => text);
  return usage.wide || known.length < used.length ? known.concat(lists.keys) : known;
}

function keysOf({ keys, unknown }: Pick<Usage, "keys" | "unknown">, lists: Lists): Name[] {
  return keys.flatMap((shape) => namesOf(shape, lists)).concat(unknown ? ANY_NAME : []);
}

/** As `keysOf`, but the names that start as the first key does, up to what decides their slot, count as one. */
function keysByHead(invocation: Invocation, usage: Usage, lists: Lists): Name[] {
  // A user's rules may allow only some of them.
  const head = lists.keys.length > 0 && invocation.session.unrestricted ? headOf(invocation, lists.keys[0]) : null;
  if (head === null) return keysOf(usage, lists);
  const keys = usage.keys.filter(
    ({ pieces: [first] }) => typeof first !== "object" || !lists[first.list][first.index - 1]?.startsWith(head),
  );
  const others = keysOf({ keys, unknown: usage.unknown }, lists);
  return keys.length === usage.keys.length ? others : [{ text: head, open: true }, ...others];
}

/** The call's count of keys must be right. */
export function routeOf(invocation: Invocation, callable: Callable): Route {
  const { session, footprint, inTransaction } = invocation;
  // What a transaction runs as a step of its own must be in a log, for whoever has to finish it.
  const mustStep = inTransaction && isUnderGate(session);
  const mayGoPlain = !mustStep && isPlain(invocation, callable);
  if (mayGoPlain && (session.unrestricted || isAllowed(invocation, callable, callable.profile.usage, [ANY_NAME], [])))
    return { slot: footprint.slot, mapping: null };
  return routeByNames(invocation, callable, mustStep);
}

function routeByNames(invocation: Invocation, callable: Callable, mustStep: boolean): Route {
  const { proxy, footprint } = invocation;
  const lists = listsOf(invocation);
  const usage = callable.profile.usageIn(invocation, lists);
  const used = proxy.facts.cluster ? keysByHead(invocation, usage, lists) : keysOf(usage, lists);
  const channels = usage.channels.flatMap((each) => namesOf(each.shape, lists).map((name) => ({ ...each, ...name })));
  const allowed = isAllowed(invocation, callable, usage, used, channels);
  const firstKey = lists.keys[0] ?? used[0]?.text ?? "";
  const onNode = (slot: number): OnNode => {
    const isDirect = allowed && ((slot === footprint.slot && slot !== NO_SLOT) || !proxy.facts.cluster);
    if (isDirect && needsNoMapping(invocation, callable, usage, used)) return { slot, mapping: null };
    return { slot, mapping: mappingFor(invocation, callable, firstKey, !allowed) };
  };
  if (!proxy.facts.cluster) return onNode(0);

  const claimOn = (name: Name) => ({ slot: slotOfName(invocation, name), name: name.open ? null : name.text });
  const owners = channels.map(({ text, open, sharded }) => ({
    slot: open ? NO_SLOT : channelRoutingOf(proxy).slotOf(sharded ? "sharded" : "channel", text),
    name: "",
  }));
  const needed = owners.filter(
    (owner, at) => channels[at].sharded || channels[at].counted || (used.length === 0 && owner.slot !== NO_SLOT),
  );
  const slots = new Set([...used.map(claimOn), ...needed].map(({ slot }) => slot));
  const isProven = !usage.wide && !usage.unknown && !slots.has(NO_SLOT);
  if (isProven && slots.size <= 1 && allowed && !mustStep) return onNode(slots.values().next().value ?? footprint.slot);

  const isBounded = isProven && owners.every(({ slot }) => slot !== NO_SLOT);
  const reach = isBounded ? [...keysOf(usage, lists).map(claimOn), ...owners] : "writes all";
  slots.delete(NO_SLOT);
  for (const { slot } of invocation.keys) slots.add(slot);
  if (mustStep || slots.size > 1) return { reach, atHome: null };
  if (lackForScriptSteps(proxy) !== null) return homeAt(invocation, callable, firstKey, false);
  const mayStay = !isProven && !usage.wide && !callable.source.isRandom && callable.stays >= 0;
  if (!mayStay || headOf(invocation, firstKey) === null || mentionsSibling(invocation, firstKey, lists.args))
    return { reach, atHome: null };
  const atHome = homeAt(invocation, callable, firstKey, true);
  // If it left its slot, the later commands of its transaction would have run before it.
  const isTrusted = callable.stays >= STAYS_FOR_TRUST && !invocation.inTransaction;
  return isTrusted || cannotTry(invocation) ? atHome : { reach, atHome };
}

/**
 * Whether an argument holds another name behind the key's `pin_each`, as BullMQ's packed options hold a parent job's key.
 * Such a call is likely to leave its slot, whatever the script's other calls did.
 */
function mentionsSibling({ names }: Invocation, key: string, args: string[]): boolean {
  const each = names.pinEach.find((start) => key.startsWith(start));
  if (each === undefined) return false;
  const own = pinBehind(each, key).slice(0, -1);
  return args.some((argument) => {
    for (let at = argument.indexOf(each); at >= 0; at = argument.indexOf(each, at + own.length))
      if (!argument.startsWith(own, at) || /[\w.-]/.test(argument.charAt(at + own.length))) return true;
    return false;
  });
}

/** A trial in steps needs every shard, and a transaction across slots. */
function cannotTry({ proxy: { backend, settings }, inTransaction }: Invocation): boolean {
  if (inTransaction && settings.cross_slot_transactions === "refuse") return true;
  return backend.shards.some(({ primary }) => primary.downSince !== 0);
}

export function reachOf(route: Route): Reach {
  if (!isOnNode(route)) return route.reach;
  return route.slot === NO_SLOT ? [] : [{ slot: route.slot, name: null }];
}
