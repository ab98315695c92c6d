// The gates that one worker knows of, and who waits for whom. It does no I/O.
//
// Every entry has a place in one order that all workers agree on: a Lamport time, and then its worker's name. An entry
// waits only for earlier ones and for those that already run, so none waits in a circle and none starves.
import { type Claim, type Claims, EVERY_SLOT } from "./claims.ts";

const MOST_INDEXED = 16;

export interface Entry {
  /**
   * - `own`: this worker's gate.
   * - `foreign`: another member's, or what a dead one left. Foreign ones are ordered among themselves by their owners.
   * - `turn`: plain requests that found a gate closed. Later gates let them go first.
   */
  readonly kind: "own" | "foreign" | "turn";
  readonly time: number;
  readonly worker: string;
  readonly claims: Claims;
  /** Plain requests for its keys are held back. Until then they pass, as it is waiting itself. */
  closed: boolean;
  /** It was closed before this worker learnt of it, so it waits for none of the requests that had passed by then. */
  foundClosed?: boolean;
  /** Its owner is at work. */
  running: boolean;
  /** An entry that shares a slot with it has gone, and it does not run yet. */
  onChange(): void;
  /** Gives up its place and asks for a new one, if it can. */
  giveWay?(): void;
}

function mustWaitFor(entry: Entry, other: Entry): boolean {
  if (entry.kind === "turn") return other.closed;
  if (entry.kind === "foreign" && other.kind === "foreign") return false;
  // The parts of one gate, on several nodes.
  if (other.time === entry.time && other.worker === entry.worker) return false;
  return other.running || other.time < entry.time || (other.time === entry.time && other.worker < entry.worker);
}

function isWide({ claims }: Entry): boolean {
  return claims.size > MOST_INDEXED || claims.has(EVERY_SLOT);
}

/** Whether it was there. */
function drop(entries: Entry[], entry: Entry): boolean {
  const at = entries.indexOf(entry);
  if (at >= 0) entries.splice(at, 1);
  return at >= 0;
}

export class GateTable {
  readonly entries = new Set<Entry>();
  /** Each in the order of arrival, so a search for something to wait for usually ends at the first. */
  readonly #bySlot = new Map<number, Entry[]>();
  /** Those that claim every slot or many. They are few, and cheaper to ask than to index. */
  readonly #wide: Entry[] = [];

  add(entry: Entry): void {
    const { list } = entry.claims;
    this.entries.add(entry);
    if (isWide(entry)) return void this.#wide.push(entry);
    for (let at = 0; at < list.length; at += 2) {
      const near = this.#bySlot.get(list[at]);
      if (near === undefined) this.#bySlot.set(list[at], [entry]);
      else if (near.at(-1) !== entry) near.push(entry);
    }
  }

  remove(entry: Entry): void {
    if (!this.entries.delete(entry)) return;
    const { claims } = entry;
    const wasWide = drop(this.#wide, entry);
    let neighbours: Set<Entry> | undefined;
    for (const other of wasWide ? this.entries : this.#wide)
      if (!other.running && other.claims.meets(claims)) neighbours = (neighbours ?? new Set()).add(other);
    for (let at = 0; at < claims.list.length && !wasWide; at += 2) {
      const near = this.#bySlot.get(claims.list[at]);
      if (near === undefined || !drop(near, entry)) continue;
      if (near.length === 0) this.#bySlot.delete(claims.list[at]);
      for (const other of near) if (!other.running) neighbours = (neighbours ?? new Set()).add(other);
    }
    if (neighbours !== undefined) for (const other of neighbours) if (this.entries.has(other)) other.onChange();
  }

  /** A quick test, before any key is hashed. */
  mayHoldBack(slot: number): boolean {
    const wide = this.#wide;
    for (let at = 0; at < wide.length; at++) if (wide[at].claims.covers(slot)) return true;
    return this.#bySlot.has(slot);
  }

  /** Whether a plain request for the key must wait. */
  holdsBack(slot: number, claim: Claim): boolean {
    return this.#some(slot, (other) => other.closed && other.claims.conflictsWith(slot, claim));
  }

  isClear(entry: Entry): boolean {
    const blocks = (other: Entry): boolean => mustWaitFor(entry, other) && other.claims.conflictsWithAny(entry.claims);
    if (isWide(entry)) return !this.entries.values().some(blocks);
    return !entry.claims.some((slot, claim) =>
      this.#some(slot, (other) => mustWaitFor(entry, other) && other.claims.conflictsWith(slot, claim)),
    );
  }

  #some(slot: number, test: (other: Entry) => boolean): boolean {
    const near = slot === EVERY_SLOT ? this.entries : this.#bySlot.get(slot);
    if (near !== undefined) for (const other of near) if (test(other)) return true;
    for (const other of this.#wide) if (test(other)) return true;
    return false;
  }
}
