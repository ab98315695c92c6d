// SCAN and ISCAN. A scan goes shard by shard while its era lasts. If that ends first, a scan of a cluster starts over
// slot by slot, which no further change can undo, and a scan of one shard starts over on its new primary.
import type { Backend } from "../../backend/backend.ts";
import { runIdIn } from "../../backend/info-field.ts";
import type { Shard } from "../../backend/shard.ts";
import { SLOT_COUNT } from "../../backend/slot.ts";
import { array } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import { askShard, nodeAt } from "../every-shard.ts";
import type { Invocation } from "../invocation.ts";
import type { Plan } from "../policy.ts";
import { perWorker } from "../proxy-context.ts";
import { CursorFormat, ONE_NODE, parseCursor } from "./cursor.ts";
import { type Era, readEra } from "./era.ts";
import { type Harvest, parseScanOptions, startHarvest } from "./harvest.ts";
import { witnessedPlan } from "./key-scan.ts";
import { readPage, scanArguments } from "./node-scan.ts";
import { locateSlot, readSlots } from "./slot-scan.ts";

/** In a cluster the lowest bit tells these apart: 0 for BY_SHARD, and 1 for a slot (14 bits) and then IN_SLOT. */
const BY_SHARD = new CursorFormat(22, 30);
const IN_SLOT = new CursorFormat(12, 26);

/** Saves asking every shard at each step. Only the check at a scan's end has to be fresh. */
const lastEra = perWorker((): { era: Era | null } => ({ era: null }));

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
  const identify = async (): Promise<string> => runIdIn(await askShard(backend, shard, ["INFO", "server"]));
  const runId = await identify();
  const from = ONE_NODE.placeOf(cursor, runId, 1) === null ? 0n : ONE_NODE.nodeCursorOf(cursor);
  const next = await harvest.scan(shard, from, ONE_NODE);
  if (next !== 0n) return ONE_NODE.encode(runId, 0, next);
  return (await identify()) === runId ? 0n : ONE_NODE.encode(runId, 0, 0n);
}

export async function scan(invocation: Invocation): Promise<Reply> {
  const { backend, facts } = invocation.proxy;
  const cursor = parseCursor(facts, invocation.args[1]);
  const harvest = startHarvest(invocation, 2);
  if (!facts.cluster) return harvest.reply(await scanOneShard(backend, backend.shards[0], harvest, cursor));
  const next = cursor % 2n === 1n ? scanBySlot(backend, harvest, cursor) : scanByShard(invocation, harvest, cursor);
  return harvest.reply(await next);
}

export async function iscan(invocation: Invocation): Promise<Reply> {
  const { args, proxy } = invocation;
  const shard = nodeAt(proxy.backend.shards, args[1]);
  const cursor = parseCursor(proxy.facts, args[2]);
  const harvest = startHarvest(invocation, 3);
  return harvest.reply(await scanOneShard(proxy.backend, shard, harvest, cursor));
}

/** Outside a cluster one step of a scan can be part of a transaction. */
export function scanInTransaction(invocation: Invocation): Plan | null {
  const { facts } = invocation.proxy;
  if (facts.cluster) return null;
  const cursor = parseCursor(facts, invocation.args[1]);
  const { selection, count } = parseScanOptions(invocation, 2);
  const args = scanArguments(selection, ONE_NODE.nodeCursorOf(cursor), count);
  return witnessedPlan(0, args, cursor, (reply) => array(readPage(selection, reply).names));
}
