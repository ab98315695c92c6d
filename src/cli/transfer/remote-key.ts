import type { Control } from "../../backend/control/control.ts";
import { slotOf } from "../../backend/slot.ts";
import type { StoredKey } from "../../keyspace/record-survey.ts";
import { reservedKey } from "../../keyspace/stored-names.ts";

export type Argument = string | Buffer | number;

/** As PEXPIRETIME and HPEXPIRETIME answer. */
export const NO_EXPIRY = -1;
export const GONE = -2;

/** One key on some server. Calls made together are pipelined, and strings in replies are Buffers. */
export interface RemoteKey {
  /** Sends `command`, which may be two words, then the key's name, then `args`. */
  call<Reply>(command: string, args?: Argument[]): Promise<Reply>;
  /** In milliseconds on the backend's clock. */
  expiry(): Promise<number>;
  /** The same for fields of a hash. */
  fieldExpiries(fields: Buffer[]): Promise<number[]>;
}

export function repliesWith(error: unknown, pattern: RegExp): boolean {
  return error instanceof Error && pattern.test(error.message);
}

/** Asks each server only until it turns out to be too old for fields that expire. */
export async function askFieldExpiries(
  key: RemoteKey,
  server: { lacksFieldExpiry: boolean },
  fields: Buffer[],
): Promise<number[]> {
  try {
    if (!server.lacksFieldExpiry) return await key.call("HPEXPIRETIME", ["FIELDS", fields.length, ...fields]);
  } catch (error) {
    if (!repliesWith(error, /^ERR unknown command/)) throw error;
    server.lacksFieldExpiry = true;
  }
  return fields.map(() => NO_EXPIRY);
}

/** Matches every draft's name, and no name that a client can store. */
export const DRAFT_PATTERN = "__slotless:x{*}draft:*";
export const DRAFT_NAME = /^__slotless:x\{[0-9a-z]+\}draft:/;

export class BackendKey implements RemoteKey {
  readonly #control: Control;
  readonly #slot: number;

  constructor(
    control: Control,
    readonly place: StoredKey,
  ) {
    this.#control = control;
    this.#slot = control.facts.cluster ? slotOf(place.stored) : 0;
  }

  call<Reply>(command: string, args: Argument[] = []): Promise<Reply> {
    const { backendDatabase, stored } = this.place;
    return this.#control.call(this.#slot, backendDatabase, [...command.split(" "), stored, ...args]) as Promise<Reply>;
  }

  expiry(): Promise<number> {
    return this.call("PEXPIRETIME");
  }

  fieldExpiries(fields: Buffer[]): Promise<number[]> {
    // A cluster in the middle of an upgrade has nodes of both kinds, so the answer is not kept.
    return askFieldExpiries(this, { lacksFieldExpiry: false }, fields);
  }

  /** A new reserved key in the same slot, where a value can be built unseen and then renamed to this one. */
  draft(): BackendKey {
    const stored = reservedKey(this.#slot, `draft:${crypto.randomUUID()}`);
    return new BackendKey(this.#control, { backendDatabase: this.place.backendDatabase, stored });
  }
}
