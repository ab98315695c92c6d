// What a script or a library can ask of Redis, read from its text once.
import type { Expression, FunctionDeclaration, Node } from "luaparse";
import { ANYTHING, type Element, type Shape, Shapes } from "./shapes.ts";
import { argumentsOf, type Call, isCall, Syntax, spreads, startOf, type Variable } from "./syntax.ts";

/** One place that calls `redis.call` or `redis.pcall`. */
export interface Site {
  /** By argument, the command's name first. */
  args: Shape[][];
  /** What may follow them: the elements of a list from one on, or anything. */
  rest: Element | "anything" | null;
  usesReply: boolean;
  /** By argument, and then that of `rest`. */
  nodes: Node[];
}

/** A script, or one function of a library. */
export interface Routine {
  sites: Site[];
  /** See `Shapes.onlyLeadTo`. */
  onlyLeadTo(keyArguments: Set<Node>): boolean;
}

/** What a script can reach the real `redis` by, or change the string methods that the runtime relies on. */
const REFLECTION = ["_G", "load", "loadstring", "getfenv", "setfenv", "getmetatable"];
/** These put a string of the script's choice into an error, as do cjson's settings and a field whose name has an escape. */
const QUOTING = ["error", "assert", "collectgarbage"];
const QUOTES = /(en|de)code_|\[\s*(\[|"[^"\n]*\\|'[^'\n]*\\)/;
/** None of these gives a table with a field `err`. */
const MAKES_NO_ERROR =
  /^(redis|server|KEYS|ARGV|tonumber|tostring|type|unpack|select|i?pairs|math|string|table|bit|redis\.(call|status_reply|log|sha1hex))$/;
const CALLS = /^redis\.p?call$/;

const ANY_SITE: Site = { args: [[ANYTHING]], rest: "anything", usesReply: true, nodes: [] };
export const ANY_ROUTINE: Routine = { sites: [ANY_SITE], onlyLeadTo: () => false };

export class Program {
  /** It does more with `redis` than read its fields, so it needs a stand-in that is as read-only as the real one. */
  readonly reflects: boolean;
  /** A run can depend on more than its arguments and replies. */
  readonly isRandom: boolean;
  /** It can read the text of a command's error. */
  readonly catches: boolean;
  /** An error that it raises can hold a line end. */
  readonly quotesInErrors: boolean;
  /** Its result can be an error of its own making, which could pass for a node's. */
  readonly returnsErrors: boolean;
  /** It uses `redis.acl_check_cmd`. */
  readonly asksRights: boolean;
  readonly #syntax: Syntax;
  /** Each with whether its first argument is the function, as in `pcall(redis.call, ...)`. */
  readonly #calls = new Map<Call, boolean>();
  #passesCallOn = false;

  /** Throws for what is not Lua 5.1. */
  constructor(code: string) {
    const syntax = new Syntax(code);
    const { globals } = syntax;
    const fieldsOf = (...tables: string[]): Node[] =>
      tables.flatMap((name) => globals.get(name)?.reads ?? []).map((read) => syntax.parentOf(read) as Node);
    const fields = fieldsOf("redis", "server");
    const isPlain = (field: Node): boolean => syntax.builtinOf(field) !== null && !syntax.isAssigned(field);
    this.#syntax = syntax;
    this.reflects = REFLECTION.some((name) => globals.has(name)) || !fields.every(isPlain);
    this.isRandom =
      globals.has("os") || fieldsOf("math").some((field) => (syntax.builtinOf(field) ?? "random").includes("random"));
    this.catches =
      ["pcall", "xpcall", "coroutine"].some((name) => globals.has(name)) ||
      fields.some((field) => syntax.builtinOf(field) === "redis.pcall");
    this.quotesInErrors = this.reflects || QUOTING.some((name) => globals.has(name)) || QUOTES.test(code);
    const builtins = [...globals.keys(), ...fields.map((field) => syntax.builtinOf(field) ?? "")];
    this.returnsErrors = syntax.setsFields || !builtins.every((name) => MAKES_NO_ERROR.test(name));
    this.asksRights = fields.some((field) => syntax.builtinOf(field) === "redis.acl_check_cmd");
    for (const field of fields) if (CALLS.test(syntax.builtinOf(field) ?? "")) this.#follow(field);
  }

  /** Where `return redis.call(...)` has its call. Lua keeps no frame for it, and an error would name no line. */
  get tailCalls(): number[] {
    const isTail = (call: Call): boolean => {
      const parent = this.#syntax.parentOf(call);
      return parent?.type === "ReturnStatement" && parent.arguments.length === 1;
    };
    return [...this.#calls].flatMap(([call, guarded]) => (!guarded && isTail(call) ? startOf(call) : []));
  }

  /** Where these globals are assigned to. */
  assignmentsTo(names: string[]): number[] {
    return names.flatMap((name) => this.#syntax.globals.get(name)?.writes.map(startOf) ?? []);
  }

  script(): Routine {
    const { globals } = this.#syntax;
    const shapes = new Shapes(this.#syntax, { keys: globals.get("KEYS"), args: globals.get("ARGV") }, () => true);
    return this.#routine(shapes, () => true);
  }

  /** By lower-case name, those that are plainly registered. */
  functions(): Map<string, Routine> {
    const syntax = this.#syntax;
    const registrations = syntax.calls.filter(({ base }) => syntax.builtinOf(base) === "redis.register_function");
    const callbacks = registrations.map((call) => this.#callbackIn(call));
    const entries = new Set(callbacks.map((each) => each?.callback));
    // One that is kept in a table or a variable could be called by a later run, with an earlier run's keys.
    const isKept = (each: FunctionDeclaration): boolean =>
      !entries.has(each) && (syntax.holderOf(each)?.reads.some((read) => !syntax.callOf(read)) ?? true);
    const reads = syntax.functions.flatMap((each) => syntax.holderOf(each)?.reads ?? []);
    const mayCall = new Set([...this.#calls.keys(), ...reads].flatMap((node) => syntax.functionsAround(node)));
    const keptCalls = mayCall.values().some(isKept);
    const found = new Map<string, Routine>();
    for (const each of keptCalls ? [] : callbacks) if (each) found.set(each.name, this.#function(each.callback));
    return found;
  }

  /** `callee` is `redis.call` or `redis.pcall`, or a local that holds it. */
  #follow(callee: Node): void {
    const syntax = this.#syntax;
    const parent = syntax.parentOf(callee);
    const alias = syntax.holderOf(callee);
    if (alias !== undefined) for (const read of alias.reads) this.#follow(read);
    else if (syntax.callOf(callee)) this.#calls.set(parent as Call, false);
    else if (isCall(parent) && syntax.builtinOf(parent.base) === "pcall" && argumentsOf(parent)[0] === callee)
      this.#calls.set(parent, true);
    else this.#passesCallOn = true;
  }

  #callbackIn(registration: Call): { name: string; callback: FunctionDeclaration } | null {
    const syntax = this.#syntax;
    const args = argumentsOf(registration);
    const fields = args[0]?.type === "TableConstructorExpression" ? args[0].fields : null;
    const field = (name: string): Expression | undefined =>
      fields?.findLast((each) => each.type === "TableKeyString" && each.key.name === name)?.value;
    const [name, given] = fields === null ? args : [field("function_name"), field("callback")];
    const variable = syntax.variableOf(given);
    const [origin] = variable?.origins ?? [];
    // Called from elsewhere too, it could be given any keys.
    const isOnly = variable?.origins.length === 1 && variable.reads.length === 1 && origin.kind === "value";
    const callback = isOnly ? origin.value : given;
    const isPlain =
      syntax.functionsAround(registration).length === 0 && !fields?.some(({ type }) => type === "TableKey");
    if (!isPlain || syntax.parentOf(syntax.parentOf(registration) as Node)?.type !== "Chunk") return null;
    if (name?.type !== "StringLiteral" || callback?.type !== "FunctionDeclaration") return null;
    return { name: name.value.toLowerCase(), callback };
  }

  #function(callback: FunctionDeclaration): Routine {
    const syntax = this.#syntax;
    const [keys, args] = callback.parameters.map((parameter) => syntax.variableOf(parameter));
    const isPrivate = ({ owner, writes }: Variable): boolean => owner !== null || writes.length === 0;
    const reached = new Map([[callback, true]]);
    const isInReach = (node: Node): boolean => {
      const outermost = syntax.functionsAround(node).at(-1);
      if (outermost === undefined) return false;
      if (!reached.has(outermost)) {
        // A function that is being looked at counts as reached, which errs on the safe side.
        reached.set(outermost, true);
        const calls = syntax.holderOf(outermost)?.reads.filter((read) => syntax.callOf(read)) ?? [];
        reached.set(outermost, calls.some(isInReach));
      }
      return reached.get(outermost) as boolean;
    };
    return this.#routine(new Shapes(syntax, { keys, args }, isPrivate), isInReach);
  }

  #routine(shapes: Shapes, isInReach: (call: Call) => boolean): Routine {
    if (this.reflects || this.#passesCallOn) {
      const named = this.#calls.keys().map((call) => this.#siteOf(shapes, call));
      return { ...ANY_ROUTINE, sites: [ANY_SITE, ...named] };
    }
    const sites = [...this.#calls.keys().filter(isInReach)].map((call) => this.#siteOf(shapes, call));
    return { sites, onlyLeadTo: (keyArguments) => !this.catches && shapes.onlyLeadTo(keyArguments) };
  }

  #siteOf(shapes: Shapes, call: Call): Site {
    const nodes = argumentsOf(call).slice(Number(this.#calls.get(call)));
    const last = nodes.at(-1) as Expression;
    const isOne = !spreads(last) || (isCall(last) && /^(table\.remove|to(string|number))$/.test(this.#builtin(last)));
    return {
      args: (isOne ? nodes : nodes.slice(0, -1)).map((node) => shapes.of(node)),
      rest: isOne ? null : (shapes.unpacked(last) ?? "anything"),
      usesReply: this.#syntax.parentOf(call)?.type !== "CallStatement",
      nodes,
    };
  }

  #builtin({ base }: Call): string {
    return this.#syntax.builtinOf(base) ?? "";
  }
}
