import { reservedKey } from "./stored-names.ts";

/**
 * A key that never exists. While a slot migrates, both of its nodes turn away a call that names this key and one more,
 * so the call cannot run with only some of its data at hand.
 */
export function guardKey(slot: number, name = ""): string {
  return reservedKey(slot, `guard${name}`);
}
