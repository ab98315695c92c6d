import type { Backend } from "../backend/backend.ts";
import { MAX_COMMANDS } from "../metrics/counters.ts";
import type { Frame } from "../resp/frame.ts";
import { error } from "../resp/replies.ts";
import type { Reply } from "../resp/reply.ts";
import { untilZero } from "./c-strings.ts";
import { Command } from "./command.ts";
import { type CommandSpec, parseCommandSpec } from "./command-spec.ts";
import { wrongArity } from "./errors.ts";
import { defaultPolicy } from "./forward.ts";
import { keylessSpec, OWN_CONTAINERS } from "./own-containers.ts";
import type { Policies, Policy, Stage } from "./policy.ts";
import { isAtLeast, type ServerFacts } from "./proxy-context.ts";

const TABLE_SIZE = 8192;
const LOWER = Uint8Array.from({ length: 256 }, (_, byte) => (byte >= 0x41 && byte <= 0x5a ? byte + 0x20 : byte));
const LONGEST_NAME = 128;
const RECHECK_MS = 1000;
const LEARNING_PATIENCE_MS = 500;

/** Counts what no other command does: unknown ones, and those learnt after the start. */
export const OTHER_COMMANDS = 0;

function hash(bytes: Uint8Array, start: number, end: number): number {
  let sum = 0;
  for (let at = start; at < end; at++) sum = (Math.imul(sum, 37) + (bytes[at] | 0x20)) | 0;
  return sum & (TABLE_SIZE - 1);
}

/** The backend's commands and the proxy's own, each with its policy. */
export class Catalog {
  #last: Command | null = null;
  #firstWord = 0;
  #secondWord = 0;
  /** By `Command.id`. The same in every thread that was given the same specifications. */
  readonly names: string[];
  readonly #stages: Stage[];
  readonly #policies: Map<string, Policy>;
  readonly #table = new Array<Command | null>(TABLE_SIZE).fill(null);
  readonly #byName = new Map<string, Command>();
  readonly #checked = new Set<string>();
  readonly #terse: boolean;

  /** `facts` choose the wording of errors. Commands among `earlierNames` keep those ids. */
  constructor(
    specs: CommandSpec[],
    policies: Policies,
    stages: Stage[] = [],
    facts?: ServerFacts,
    earlierNames = ["other"],
  ) {
    this.names = [...earlierNames];
    this.#stages = stages;
    this.#terse = facts !== undefined && isAtLeast(facts, "8.8.0");
    this.#policies = new Map(Object.entries(policies));
    const own = Object.entries(policies).flatMap(([name, { arity }]) =>
      arity === undefined ? [] : [keylessSpec(name, arity)],
    );
    for (const spec of [...own, ...specs, ...OWN_CONTAINERS]) if (!this.#byName.has(spec.name)) this.#add(spec, true);
  }

  /** Subcommands too, but not their containers unless those can run bare. */
  get commands(): Command[] {
    return [...this.#byName.values()].flatMap((command) => {
      const subcommands = [...command.subcommands.values()];
      return subcommands.length > 0 && command.minArguments > 1 ? subcommands : [command, ...subcommands];
    });
  }

  get(lowerCaseName: string): Command | undefined {
    return this.#byName.get(lowerCaseName);
  }

  /** Whether the proxy knows of the command, although the backend may lack it. */
  hasPolicy(lowerCaseName: string): boolean {
    return this.#policies.has(lowerCaseName);
  }

  /** By the bytes of the frame's first argument. For a subcommand this gives its container. */
  find({ bytes, offsets }: Frame): Command | null {
    const length = offsets[1] - offsets[0];
    if (length < 3 || length > 8) return this.#lookUp(bytes, offsets[0], length);
    // Most names fit in two words and come many times in a row. After a read, the table is not in the cache.
    const first = bytes.readInt32LE(offsets[0]);
    const second = bytes.readInt32LE(offsets[1] - 4);
    if (first === this.#firstWord && second === this.#secondWord && this.#last?.name.length === length)
      return this.#last;
    this.#firstWord = first;
    this.#secondWord = second;
    this.#last = this.#lookUp(bytes, offsets[0], length);
    return this.#last;
  }

  #lookUp(bytes: Buffer, start: number, length: number): Command | null {
    if (length > LONGEST_NAME) return null;
    for (let at = hash(bytes, start, start + length); ; at = (at + 1) & (TABLE_SIZE - 1)) {
      const command = this.#table[at];
      if (command === null) return null;
      const name = command.nameBytes;
      if (name.length !== length) continue;
      let same = 0;
      while (same < length && name[same] === LOWER[bytes[start + same]]) same++;
      if (same === length) return command;
    }
  }

  /** The command or subcommand that the frame calls, or Redis's error for an unknown one or a wrong count. */
  resolve(frame: Frame): Command | Reply {
    const named = this.find(frame);
    if (named === null) return this.unknownCommand(frame);
    const command = named.isContainer && frame.count > 1 ? subcommandOf(named, frame) : named;
    if (!(command instanceof Command)) return command;
    return frame.count < command.minArguments || frame.count > command.maxArguments ? wrongArity(command) : command;
  }

  unknownCommand(frame: Frame): Reply {
    if (this.#terse && frame.count === 1) return error(`ERR unknown command '${quoted(frame, 0)}'`);
    let rest = "";
    for (let i = 1; i < frame.count && rest.length < 128; i++) rest += `'${quoted(frame, i, 128 - rest.length)}' `;
    return error(`ERR unknown command '${quoted(frame, 0)}', with args beginning with: ${rest}`);
  }

  /**
   * Asks every primary about a command that `resolve` rejected: a module or an upgrade may have added it, a subcommand
   * or an argument. Returns null if it just has.
   */
  learn(frame: Frame, backend: Backend): Promise<void> | null {
    const name = quoted(frame, 0, LONGEST_NAME + 1);
    if (name.length > LONGEST_NAME || name.includes("|") || this.#checked.has(name)) return null;
    const asked = backend.shards.map(async ({ primary }) => {
      const [row] = (await backend.callNode(primary, ["COMMAND", "INFO", name])).elements();
      if (row?.isAggregate) this.#add(parseCommandSpec(row.value()), false);
    });
    return Promise.race([Promise.all(asked), Bun.sleep(LEARNING_PATIENCE_MS)]).then(() => {
      if (this.#checked.size === 0) setTimeout(() => this.#checked.clear(), RECHECK_MS);
      this.#checked.add(name);
    });
  }

  #add(spec: CommandSpec, counted: boolean): void {
    const known = this.#byName.get(spec.name);
    const command = this.#widen(known, spec, undefined, counted);
    for (const sub of spec.subcommands) {
      const name = sub.name.slice(spec.name.length + 1);
      command.subcommands.set(name, this.#widen(command.subcommands.get(name), sub, spec.name, counted));
    }
    command.isContainer = command.subcommands.size > 0;
    this.#byName.set(spec.name, command);
    let at = hash(command.nameBytes, 0, command.nameBytes.length);
    while (this.#table[at] !== null && this.#table[at] !== known) at = (at + 1) & (TABLE_SIZE - 1);
    this.#table[at] = command;
    this.#last = null;
  }

  /** Among nodes of several versions, the one that accepts the most counts. The others reject for themselves. */
  #widen(known: Command | undefined, spec: CommandSpec, container: string | undefined, counted: boolean): Command {
    const wider =
      known === undefined || Math.abs(spec.arity) < known.minArguments || (spec.arity < 0 && known.spec.arity > 0);
    if (!wider) return known;
    if (counted && this.names.length < MAX_COMMANDS && !this.names.includes(spec.name)) this.names.push(spec.name);
    const id = Math.max(OTHER_COMMANDS, this.names.indexOf(spec.name));
    const written = this.#policies.get(spec.name) ?? this.#policies.get(container ?? spec.name);
    const command = new Command(spec, written ?? defaultPolicy(spec), known?.id ?? id, this.#stages);
    for (const [name, sub] of known?.subcommands ?? []) command.subcommands.set(name, sub);
    return command;
  }
}

/** Redis quotes with C's `%.128s`, which also stops at a zero byte. */
function quoted({ bytes, offsets }: Frame, index: number, limit = 128): string {
  const start = offsets[2 * index];
  return untilZero(bytes.toString("latin1", start, Math.min(offsets[2 * index + 1], start + limit)));
}

function subcommandOf(container: Command, frame: Frame): Command | Reply {
  const name = quoted(frame, 1);
  const subcommand = container.subcommands.get(name.toLowerCase());
  return subcommand ?? error(`ERR unknown subcommand '${name}'. Try ${container.title} HELP.`);
}
