/** Both ends are included. */
export type SlotRange = [first: number, last: number];

export function includesSlot(ranges: SlotRange[], slot: number): boolean {
  return ranges.some(([first, last]) => first <= slot && slot <= last);
}

export function countSlots(ranges: SlotRange[]): number {
  return ranges.reduce((count, [first, last]) => count + last - first + 1, 0);
}
