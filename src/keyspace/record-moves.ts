// A value in escrow shows in no scan of clients' keys, yet it will be delivered under the name that its move recorded.
import type { Control } from "../backend/control/control.ts";
import type { Mapping } from "./mapping.ts";
import { type ClientKey, filledDatabases } from "./record-survey.ts";
import { JOURNAL_SLOTS, journalKey } from "./reserved-keys.ts";
import { splitStoredName } from "./stored-names.ts";

type Ends = Record<"source" | "destination", { database: number; stored: string }>;

/** The unfinished cross-slot moves that name a key which `mapping` stores elsewhere: that key, by the move's id. */
export async function strandedMoves(control: Control, mapping: Mapping): Promise<Map<string, ClientKey>> {
  const stranded = new Map<string, ClientKey>();
  if (!control.facts.cluster) return stranded;
  const reads = [0, ...(await filledDatabases(control))].flatMap((backendDatabase) =>
    JOURNAL_SLOTS.map((slot) => control.call(slot, backendDatabase, ["HGETALL", journalKey(slot)])),
  );
  const items = ((await Promise.all(reads)) as Buffer[][]).flat();
  for (let at = 0; at < items.length; at += 2) {
    const { source, destination }: Ends = JSON.parse(items[at + 1].toString("latin1"));
    for (const { database, stored } of [source, destination]) {
      const key = splitStoredName(stored)?.key ?? stored;
      if (database < mapping.layout.databases && mapping.names(database).stored(key) === stored) continue;
      stranded.set(items[at].toString("latin1"), { database, key });
    }
  }
  return stranded;
}
