import type { CallOptions } from "../backend/call.ts";
import type { DatabaseNames } from "../keyspace/mapping.ts";
import type { Protocol } from "../resp/reply.ts";
import type { Command } from "./command.ts";
import { keyPositions } from "./key-positions.ts";
import type { ProxyContext } from "./proxy-context.ts";
import type { Session } from "./session.ts";

export interface Key {
  /** Its place among the arguments. */
  index: number;
  /** As the client wrote it. */
  name: string;
  stored: string;
  slot: number;
}

/** One command with its arguments decoded, for every path but plain forwarding. Strings are latin1. */
export class Invocation {
  readonly proxy: ProxyContext;
  /** As they were when the command arrived: the client may have moved on by the time of its reply. */
  readonly protocol: Protocol;
  readonly names: DatabaseNames;
  /** For the query cache: the stored names that it may have written, where those are not just its own keys. */
  written: string[] | "everything" | null = null;
  #keys: Key[] | null = null;

  constructor(
    readonly session: Session,
    readonly command: Command,
    /** With the command's name first. */
    readonly args: string[],
    readonly database = session.database,
  ) {
    this.proxy = session.proxy;
    this.protocol = session.protocol;
    this.names = this.proxy.mapping.names(database);
  }

  get keys(): Key[] {
    this.#keys ??= keyPositions(this.command.spec, this.args).map((index) => {
      const name = this.args[index];
      const stored = this.names.stored(name);
      return { index, name, stored, slot: this.proxy.mapping.slotOfStored(stored) };
    });
    return this.#keys;
  }

  get spansSlots(): boolean {
    const { keys } = this;
    return keys.some((key) => key.slot !== keys[0].slot);
  }

  /** A copy of the arguments in which each key has its stored name. */
  storedArgs(): string[] {
    const args = this.args.slice();
    for (const { index, stored } of this.keys) args[index] = stored;
    return args;
  }

  /** For a backend call in this command's database, whose reply has the client's protocol. */
  callOptions(flags = 0): CallOptions {
    return { protocol: this.protocol, database: this.names.backendDatabase, flags, origin: this.session };
  }

  /** Another command of the same client, in the same database. */
  derive(args: string[], database = this.database): Invocation {
    return new Invocation(this.session, this.proxy.catalog.resolve(args) as Command, args, database);
  }
}
