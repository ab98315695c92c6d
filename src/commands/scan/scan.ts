// SCAN and ISCAN. A scan goes shard by shard while its era lasts. If that ends first, a scan of a cluster starts over
// slot by slot, which no further change can undo, and a scan of one shard starts over on its new primary.
import type { Backend } from "../../backend/backend.ts";
import type { Shard } from "../../backend/shard.ts";
import { SLOT_COUNT } from "../../backend/slot.ts";
import { array, ErrorReply } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import { parseInteger } from "../../resp/request-reader.ts";
import type { Invocation } from "../invocation.ts";
import { isWord } from "../key-positions.ts";
import { perWorker } from "../proxy-context.ts";
import { askShard, NOT_AN_INTEGER, nodeAt, SYNTAX_ERROR } from "../server/every-shard.ts";
import { CursorFormat, parseCursor } from "./cursor.ts";
import { type Era, readEra, runIdIn } from "./era.ts";
import { STEP, scanShard } from "./node-scan.ts";
import { type Selection, selectKeys } from "./selection.ts";
import { locateSlot, readSlots } from "./slot-scan.ts";

/** In a cluster the lowest bit tells these apart: 0 for BY_SHARD, and 1 for a slot (14 bits) and then IN_SLOT. */
const BY_SHARD = new CursorFormat(22, 30);
const IN_SLOT = new CursorFormat(12, 26);
export const ONE_NODE = new CursorFormat(22, 31);

/** How many keys one call looks at, beyond its COUNT, in search of some to return. */
const EXTRA_EFFORT = 10 * STEP;
const MAX_COUNT = 2 ** 31;

/** Saves asking every shard at each step. Only the check at a scan's end has to be fresh. */
const lastEra = perWorker((): { era: Era | null } => ({ era: null }));

/** One call's findings. It asks for more at a time when few of the keys turn out to be wanted. */
class Harvest {
  readonly #backend: Backend;
  readonly #batches: string[][] = [];
  readonly #count: number;
  readonly #effort: number;
  #found = 0;
  #examined = 0;

  constructor(
    { proxy }: Invocation,
    readonly selection: Selection,
    count: number,
  ) {
    this.#backend = proxy.backend;
    this.#count = count;
    this.#effort = proxy.mapping.transparent ? count : count + EXTRA_EFFORT;
  }

  get enough(): boolean {
    return this.#found >= this.#count || this.#examined >= this.#effort;
  }

  get nextCount(): number {
    const missing = Math.max(1, this.#count - this.#found);
    const needed = Math.ceil((missing * this.#examined) / Math.max(1, this.#found));
    return Math.max(missing, Math.min(needed, STEP));
  }

  add(names: string[], examined: number): void {
    this.#batches.push(names);
    this.#found += names.length;
    this.#examined += examined;
  }

  /** Returns the node's cursor, which is 0 at the shard's end. */
  async scan(shard: Shard, from: bigint, format: CursorFormat, selection = this.selection): Promise<bigint> {
    for (let cursor = from; ; ) {
      const count = this.enough ? STEP : this.nextCount;
      const page = await scanShard(this.#backend, shard, selection, cursor, count);
      cursor = page.cursor;
      this.add(page.names, cursor === 0n ? page.names.length : count);
      if (cursor === 0n || (this.enough && format.canPause(from, cursor))) return cursor;
    }
  }

  reply(cursor: bigint): Reply {
    return array([String(cursor), array([...new Set(this.#batches.flat())])]);
  }
}

export function parseScanOptions(invocation: Invocation, from: number): { selection: Selection; count: number } {
  const { args } = invocation;
  let pattern = "*";
  let type: string | null = null;
  let count: number | null = 10;
  for (let at = from; at < args.length; at += 2) {
    if (at + 1 === args.length) throw new ErrorReply(SYNTAX_ERROR);
    if (isWord(args[at], "match")) pattern = args[at + 1];
    else if (isWord(args[at], "type")) type = args[at + 1];
    else if (isWord(args[at], "count")) count = parseInteger(args[at + 1]);
    else throw new ErrorReply(SYNTAX_ERROR);
    if (count === null || count < 1) throw new ErrorReply(count === null ? NOT_AN_INTEGER : SYNTAX_ERROR);
  }
  return { selection: selectKeys(invocation, pattern, type), count: Math.min(count, MAX_COUNT) };
}

function startHarvest(invocation: Invocation, optionsAt: number): Harvest {
  const { selection, count } = parseScanOptions(invocation, optionsAt);
  return new Harvest(invocation, selection, count);
}

function slotCursor(slot: number, within = 0n): bigint {
  return (((within << 14n) | BigInt(slot)) << 1n) | 1n;
}

/** Returns 0 when the slot is done. */
async function scanCrowdedSlot(backend: Backend, harvest: Harvest, slot: number, within: bigint): Promise<bigint> {
  const { shards, identity, selection } = await locateSlot(backend, harvest.selection, slot);
  if (shards.length === 0) return 0n;
  const known = IN_SLOT.placeOf(within, identity, shards.length);
  const place = known ?? 0;
  const next = await harvest.scan(
    shards[place],
    known === null ? 0n : IN_SLOT.nodeCursorOf(within),
    IN_SLOT,
    selection,
  );
  if (next !== 0n) return IN_SLOT.encode(identity, place, next);
  if (place + 1 < shards.length) return IN_SLOT.encode(identity, place + 1, 0n);
  const now = await locateSlot(backend, selection, slot);
  return now.identity === identity ? 0n : IN_SLOT.encode(now.identity, 0, 0n);
}

async function scanBySlot(backend: Backend, harvest: Harvest, cursor: bigint): Promise<bigint> {
  let slot = Number(BigInt.asUintN(14, cursor >> 1n));
  let within = cursor >> 15n;
  while (slot < SLOT_COUNT && !harvest.enough) {
    if (within === 0n) {
      const { end, names, examined } = await readSlots(backend, harvest.selection, slot, harvest.nextCount);
      harvest.add(names, examined);
      if (end > slot) {
        slot = end;
        continue;
      }
    }
    within = await scanCrowdedSlot(backend, harvest, slot, within);
    if (within === 0n) slot++;
  }
  return slot === SLOT_COUNT ? 0n : slotCursor(slot, within);
}

async function scanByShard({ proxy }: Invocation, harvest: Harvest, cursor: bigint): Promise<bigint> {
  const { backend } = proxy;
  const remembered = lastEra(proxy);
  const placeIn = (era: Era): number | null =>
    cursor === 0n ? 0 : BY_SHARD.placeOf(cursor >> 1n, era.identity, era.witnesses.length);
  const current = (era: Era): boolean =>
    era.witnesses.every(({ shard, process }) => backend.shards.includes(shard) && shard.primary.view.runId === process);
  let { era } = remembered;
  if (era === null || cursor === 0n || placeIn(era) === null || !current(era)) era = await readEra(backend);
  remembered.era = era;
  const first = placeIn(era);
  if (first === null || !era.settled) return scanBySlot(backend, harvest, slotCursor(0));

  let nodeCursor = BY_SHARD.nodeCursorOf(cursor >> 1n);
  for (let place = first; place < era.witnesses.length; ) {
    if (harvest.enough) return BY_SHARD.encode(era.identity, place, nodeCursor) << 1n;
    nodeCursor = await harvest.scan(era.witnesses[place].shard, nodeCursor, BY_SHARD);
    if (nodeCursor === 0n) place++;
  }
  return (await readEra(backend)).identity === era.identity ? 0n : slotCursor(0);
}

async function scanOneShard(backend: Backend, shard: Shard, harvest: Harvest, cursor: bigint): Promise<bigint> {
  const identify = async (): Promise<string> => runIdIn((await askShard(backend, shard, ["INFO", "server"])).text);
  const runId = await identify();
  const from = ONE_NODE.placeOf(cursor, runId, 1) === null ? 0n : ONE_NODE.nodeCursorOf(cursor);
  const next = await harvest.scan(shard, from, ONE_NODE);
  if (next !== 0n) return ONE_NODE.encode(runId, 0, next);
  return (await identify()) === runId ? 0n : ONE_NODE.encode(runId, 0, 0n);
}

export async function scan(invocation: Invocation): Promise<Reply> {
  const { backend, facts } = invocation.proxy;
  const cursor = parseCursor(invocation.args[1]);
  const harvest = startHarvest(invocation, 2);
  if (!facts.cluster) return harvest.reply(await scanOneShard(backend, backend.shards[0], harvest, cursor));
  const next = cursor % 2n === 1n ? scanBySlot(backend, harvest, cursor) : scanByShard(invocation, harvest, cursor);
  return harvest.reply(await next);
}

export async function iscan(invocation: Invocation): Promise<Reply> {
  const { args, proxy } = invocation;
  const shard = nodeAt(proxy.backend.shards, args[1]);
  const cursor = parseCursor(args[2]);
  const harvest = startHarvest(invocation, 3);
  return harvest.reply(await scanOneShard(proxy.backend, shard, harvest, cursor));
}
