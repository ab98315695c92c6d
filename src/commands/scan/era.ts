// An era is a stretch of time in which no key changes its server, and no server its hash seed.
import type { Backend } from "../../backend/backend.ts";
import { infoField, runIdIn } from "../../backend/info-field.ts";
import type { Shard } from "../../backend/shard.ts";
import { SLOT_COUNT } from "../../backend/slot.ts";
import { askShard, shardsWithData } from "../every-shard.ts";

/** What a primary says of itself. Its word is needed: the proxy's own view may be a moment old. */
interface Witness {
  shard: Shard;
  /** Differs after a restart or a failover, even one that was undone. */
  process: string;
  /** Grows when it takes a slot, so a slot that left and came back is noticed. */
  epoch: string;
  slots: [first: number, last: number][];
  importing: number[];
  migrates: boolean;
  /** The ids of the live primaries that it knows. */
  peers: string[];
}

export interface Era {
  /** In the order of their first slots, which is the same on every proxy. */
  witnesses: Witness[];
  /** Each slot is on exactly one shard. */
  settled: boolean;
  identity: string;
}

async function hear(backend: Backend, shard: Shard): Promise<Witness> {
  if (!backend.context.cluster) {
    const info = await askShard(backend, shard, ["INFO", "server", "replication"]);
    // Set by a promotion alone, whereas master_replid also changes when the first replica connects.
    const epoch = infoField(info, "master_replid2");
    return {
      shard,
      process: runIdIn(info),
      epoch,
      slots: [[0, SLOT_COUNT - 1]],
      importing: [],
      migrates: false,
      peers: [],
    };
  }
  const [info, nodes] = await Promise.all([
    askShard(backend, shard, ["INFO", "server"]),
    askShard(backend, shard, ["CLUSTER", "NODES"]),
  ]);
  const fields = /^\S+ \S+ myself.*/m.exec(nodes.text)?.[0].split(" ") ?? [];
  const [ranges, moves] = [false, true].map((move) =>
    fields.slice(8).filter((field) => field.startsWith("[") === move),
  );
  return {
    shard,
    process: runIdIn(info),
    epoch: fields[6],
    slots: ranges.map((range) => range.split("-").map(Number)).map(([first, last = first]) => [first, last]),
    importing: moves.filter((move) => move.includes("-<-")).map((move) => Number.parseInt(move.slice(1), 10)),
    migrates: moves.length > 0,
    peers: Array.from(nodes.text.matchAll(/^(\w+) \S+ master /gm), ([, id]) => id),
  };
}

async function hearAll(backend: Backend): Promise<Witness[]> {
  const ask = (): Promise<Witness[]> => Promise.all(shardsWithData(backend).map((shard) => hear(backend, shard)));
  const heard = await ask();
  const known = new Set(backend.shards.map(({ primary }) => primary.view.id));
  if (heard.every(({ peers }) => peers.every((id) => known.has(id)))) return heard;
  await backend.refresh();
  return ask();
}

/** Also makes sure that the backend knows every shard. Throws if one cannot be reached. */
export async function readEra(backend: Backend): Promise<Era> {
  const heard = await hearAll(backend);
  const firstSlot = (witness: Witness): number => witness.slots.at(0)?.[0] ?? SLOT_COUNT;
  const witnesses = heard
    .filter(({ slots, migrates }) => slots.length > 0 || migrates)
    .sort((a, b) => firstSlot(a) - firstSlot(b));
  const owned = witnesses.flatMap(({ slots }) => slots).reduce((count, [first, last]) => count + last - first + 1, 0);
  return {
    witnesses,
    settled: owned === SLOT_COUNT && witnesses.every(({ migrates }) => !migrates),
    identity: JSON.stringify(witnesses.map(({ process, epoch, slots, migrates }) => [process, epoch, slots, migrates])),
  };
}
