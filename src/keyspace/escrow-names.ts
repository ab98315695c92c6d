// The reserved keys of cross-slot moves. They are part of the stored format: see docs/cross-slot.md.
import { isReserved, reservedKey } from "./stored-names.ts";

/** Far apart, so that they lie on different shards and moves go on while one is down. */
export const JOURNAL_SLOTS = [0, 8192, 16383];

/** A hash of the moves in progress, which lets any proxy find their other keys without a scan. */
export function journalKey(slot: number): string {
  return reservedKey(slot, "moves");
}

/** Holds the value between leaving its source and reaching its destination. */
export function escrowKey(sourceSlot: number, id: string): string {
  return reservedKey(sourceSlot, `escrow:${id}`);
}

/** Says what the destination did with the value, so that it is asked only once. */
export function receiptKey(destinationSlot: number, id: string): string {
  return reservedKey(destinationSlot, `receipt:${id}`);
}

/** Whether a stored key holds a value that may not have been delivered yet. */
export function isEscrow(stored: string): boolean {
  return isReserved(stored) && stored.startsWith("}escrow:", stored.indexOf("}"));
}
