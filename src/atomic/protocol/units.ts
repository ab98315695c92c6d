// The commands that a commit has for one slot, and how they are run exactly once.
import { Failure } from "../../backend/failures.ts";
import { lua } from "../../backend/lua.ts";
import { MARKER } from "../../keyspace/stored-names.ts";
import { type Argument, type Encodable, encodeCommand } from "../../resp/frame.ts";
import { ErrorReply, encoded, error, orThrow } from "../../resp/replies.ts";
import { type Protocol, Reply } from "../../resp/reply.ts";
import { SCRIPT_COMMAND } from "../../session/command-spec.ts";
import { OwnScript } from "../../session/own-script.ts";
import type { Hold } from "./hold.ts";
import type { Call } from "./host.ts";
import deniedLua from "./lua/denied.lua" with { type: "text" };
import whenFullLua from "./lua/when-full.lua" with { type: "text" };
import { Interrupted } from "./sending.ts";

const whenFullWith = (SCRIPT: string): string => `#!lua flags=allow-oom\n${lua(whenFullLua, { MARKER, SCRIPT })}`;
export const WHEN_FULL = whenFullWith("");
const DENIED = `#!lua flags=no-writes\n${lua(deniedLua, { MARKER })}`;
/** Lua passes at most 8,000 values to a function. An even number, so that MSET's pairs stay whole. */
const MOST_ARGUMENTS = 7000;
/** Rights depend on keys and channels only, so of a longer argument only this much is shown to the check. */
const LONGEST_CHECKED = 4096;
/** What a node answers to a command, other than a script, that it has not run. */
const REFUSAL = /^(OOM|NOREPLICAS|MISCONF|NOPERM|BUSY) /;

/** One command for one slot. */
export interface Step {
  slot: number;
  /** The backend's own. */
  database: number;
  command: Buffer;
  /**
   * A `blind` one sets or deletes one key whatever it holds, so it may be repeated while the gate is closed.
   * A `blocking` one, such as BLPOP, would wait on the shared link if it were sent without MULTI.
   */
  kind: "read" | "blind" | "write" | "script" | "blocking";
  /** How large the values are that it loads, where that is more than its own length. */
  size?: number;
  reply: Reply | null;
}

/** The steps of one slot, of which at least one writes. */
export class Unit {
  readonly commands: Buffer[] = [];
  /** By command. A SELECT has none. */
  readonly #steps: (Step | null)[] = [];
  /** It is atomic without MULTI. */
  readonly bare: boolean;
  /** No script can run it, so it would have to wait on a full node, which refuses MULTI. */
  readonly needsRoom: boolean;
  size = 0;

  constructor(
    readonly slot: number,
    steps: Step[],
  ) {
    let database = 0;
    const add = (command: Buffer, step: Step | null): void => {
      this.commands.push(command);
      this.#steps.push(step);
      this.size += step?.size ?? command.length;
    };
    for (const step of steps) {
      if (step.database !== database) add(encodeCommand(["SELECT", step.database]), null);
      database = step.database;
      add(step.command, step);
    }
    if (database !== 0) add(encodeCommand(["SELECT", 0]), null);
    const needsBlock = steps.some(({ kind }) => kind === "script" || kind === "blocking");
    this.bare = this.commands.length === 1 && !needsBlock;
    this.needsRoom =
      needsBlock ||
      this.commands.some((command) => command.length > MOST_ARGUMENTS && countOf(command) > MOST_ARGUMENTS);
  }

  /** The first reply stands, since a repeated DEL counts differently. */
  readonly deliver = (reply: Reply, at: number): void => {
    const step = this.#steps[at];
    if (step) step.reply ??= reply;
  };
}

/** Of its arguments, from its header. */
function countOf(command: Buffer): number {
  return Number.parseInt(command.toString("latin1", 1, 12), 10);
}

function argumentsOf(command: Encodable): Argument[] {
  return Array.isArray(command)
    ? command
    : Reply.of(command)
        .elements()
        .map(({ payload }) => payload);
}

export function commandsIn(bytes: Buffer): Buffer[] {
  const all = Reply.joined(encoded("*0\r\n"), [Reply.of(bytes)]);
  return all.elements().map(({ raw }) => raw);
}

function isFull(reply: Reply): boolean {
  return reply.isError && reply.text.startsWith("OOM ");
}

/** A STORE across slots is a script of the proxy's own, and the only one in its part. */
function ownScriptIn([name, source]: Argument[]): string | undefined {
  return String(name) === "EVAL" ? OwnScript.bodyOf(String(source)) : undefined;
}

function whenFull(key: Argument, commands: Encodable[], protocol: Protocol = 2): Encodable[] {
  const all = commands.map(argumentsOf);
  const source = whenFullWith(all.map(ownScriptIn).find(Boolean) ?? "");
  return [encodeCommand(["EVAL", source, 1, key, protocol, ...all.flatMap((args) => [args.length, ...args])])];
}

type Options = Omit<Call, "commands" | "block">;

/** One command whose first argument is a key of the slot. Throws its error. */
export async function write(
  hold: Hold,
  slot: number,
  command: Encodable,
  evenIfFull: boolean,
  options: Options = {},
): Promise<Reply> {
  const reply = await hold.send(slot, { commands: [command], ...options });
  if (!evenIfFull || !isFull(reply)) return orThrow(reply);
  const commands = whenFull(argumentsOf(command)[1], [command], options.protocol);
  return orThrow(orThrow(await hold.send(slot, { commands, ...options })).elements()[0]);
}

/** For the only unit of a command or a transaction, which needs no record. Throws unless it has run. */
export async function applyAlone(hold: Hold, unit: Unit, protocol: Protocol): Promise<void> {
  const { slot, commands, bare, size } = unit;
  const reply = await hold.send(slot, { commands, block: !bare, protocol, size });
  if (!bare) return orThrow(reply).elements().forEach(unit.deliver);
  if (reply instanceof Failure || (reply.isError && REFUSAL.test(reply.text))) orThrow(reply);
  unit.deliver(reply, 0);
}

/** Runs the commands and deletes the key `part`, or throws. */
export async function applyPart(
  hold: Hold,
  slot: number,
  part: string,
  commands: Buffer[],
  options: Options,
): Promise<Reply[]> {
  const block = [["DEL", part], ...commands];
  let reply = await hold.send(slot, { commands: block, block: true, ...options });
  // A full node queues nothing, and one of an older version no command that it lacks. In a script the rest can run.
  const refused = isFull(reply) || (reply.isError && /^ERR (unknown command|wrong number)/.test(reply.text));
  const fits = (args: Argument[]): boolean =>
    args.length <= MOST_ARGUMENTS && (!SCRIPT_COMMAND.test(String(args[0])) || ownScriptIn(args) !== undefined);
  if (refused && block.map(argumentsOf).every(fits)) {
    reply = await hold.send(slot, { ...options, commands: whenFull(part, block, options.protocol), settledOnly: true });
  }
  return orThrow(reply).elements().slice(1);
}

/** Throws unless they have all run. */
export async function applyInline(
  hold: Hold,
  slot: number,
  commands: Buffer[],
  protocol: Protocol,
  deliver: Unit["deliver"],
): Promise<void> {
  if (commands.length > 1) {
    try {
      const reply = await hold.send(slot, { commands, block: true, protocol });
      if (!isFull(reply)) return orThrow(reply).elements().forEach(deliver);
    } catch (thrown) {
      if (!(thrown instanceof Interrupted)) throw thrown;
    }
  }
  // A migrating slot takes one key at a time. One after the other, or the next would overtake one that is redirected.
  for (const [at, command] of commands.entries()) deliver(await write(hold, slot, command, true, { protocol }), at);
}

/** Throws NOPERM unless the backend's user may run them all. Found out later, that would leave a commit half done. */
export async function requireRights(hold: Hold, slot: number, commands: Buffer[]): Promise<void> {
  const flat: Argument[] = [];
  for (const [name, ...args] of commands.map(argumentsOf)) {
    const checked = /^(mset|del|unlink)$/i.test(String(name)) ? args.length : 1;
    for (let at = 0; at < checked; at += MOST_ARGUMENTS) {
      const some = (args.slice(at, at + MOST_ARGUMENTS) as Buffer[]).map((arg) => arg.subarray(0, LONGEST_CHECKED));
      flat.push(some.length + 1, name, ...some);
    }
  }
  const denied = orThrow(await hold.send(slot, { commands: [["EVAL", DENIED, 0, ...flat]], read: true }));
  if (denied.isNull) return;
  throw new ErrorReply(error(`NOPERM the backend's user may not run '${denied.text.toLowerCase()}' on these keys`));
}
