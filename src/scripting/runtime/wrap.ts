// Puts the runtime before a user's script or library, on its first line of code, and takes it off again.
// The runtime uses no global until it runs, since a function library is loaded without them.
import { GATE_PREFIX, RESERVED_CHANNEL } from "../../atomic/protocol/messages.ts";
import { type LuaConstants, lua } from "../../backend/lua.ts";
import { databasePrefix, MARKER, NOTIFICATION_SPACES, PUBLISHED } from "../../keyspace/stored-names.ts";
import { type ProxyContext, perWorker } from "../../session/proxy-context.ts";
import { commandList } from "./commands.ts";
import mappedLua from "./mapped.lua" with { type: "text" };
import namesLua from "./names.lua" with { type: "text" };
import nodeLua from "./node.lua" with { type: "text" };
import oneLineLua from "./one-line.lua" with { type: "text" };
import openPlainLua from "./open-plain.lua" with { type: "text" };
import openSealedLua from "./open-sealed.lua" with { type: "text" };
import ownResultLua from "./own-result.lua" with { type: "text" };
import raiseLua from "./raise.lua" with { type: "text" };
import registerLua from "./register.lua" with { type: "text" };
import rightsLua from "./rights.lua" with { type: "text" };
import runnerLua from "./runner.lua" with { type: "text" };
import sealedLua from "./sealed.lua" with { type: "text" };
import { Handling, LEFT, MAY_RUN, Naming, OWN_ERROR } from "./signals.ts";
import transparentLua from "./transparent.lua" with { type: "text" };

/** Starts the names of the functions and libraries that are the proxy's own. */
export const FUNCTION_PREFIX = "__slotless_";

/** These marks are part of the stored format: libraries stay on the nodes. */
const MAPPING_START = "--[[__slotless:1]]";
const TRANSPARENT_START = "--[[__slotless:escape]]";
const END = "--[[__slotless:end]]";
export const NO_TAIL_CALL = "--[[__slotless]]nil or ";
export const AS_GLOBAL = "--[[__slotless]]__G.";
const BARE_START = "KEYS[#KEYS]=nil do--[[__slotless:bare]]";
/** Changes with the arguments that the runtime takes. */
const VERSION = "--[[3]]";

/** A Lua pattern that matches nothing. */
export const NO_NAME = "^[^%z%Z]";

/** The globals that no script may reach directly, and those of one that `reflects`. */
const SHADOWED = ["redis", "server", "pcall", "xpcall"];
const SEALED = [
  ...SHADOWED,
  ...["_G", "__G", "loadstring", "load", "getfenv", "setfenv", "getmetatable", "setmetatable", "rawget", "rawset"],
];
/** A script in steps has these of its own too. */
export const ALL_SHADOWED = [...SEALED, "math", "coroutine", "tostring", "KEYS", "ARGV"];

/** What a library may read of `redis` while it loads. */
const LOAD_TIME_FIELDS = "log LOG_DEBUG LOG_VERBOSE LOG_NOTICE LOG_WARNING REDIS_VERSION REDIS_VERSION_NUM".split(" ");
const VALKEY_FIELDS = ["VALKEY_VERSION", "VALKEY_VERSION_NUM", "SERVER_NAME"];

const CONSTANTS = {
  ...Handling,
  first: Naming.first,
  streamNames: Naming.streams,
  series: Naming.series,
  LEFT,
  MAY_RUN,
  OWN_ERROR,
  NO_NAME,
  MARKER,
  PUBLISHED,
  GATE_PREFIX,
  RESERVED_CHANNEL,
  ESCAPE: databasePrefix(0),
  SPACES: NOTIFICATION_SPACES.join(" "),
};

/** One line, so that the user's lines keep their numbers. */
export function oneLine(text: string, constants?: LuaConstants): string {
  return lua(text, { ...CONSTANTS, ...constants })
    .replaceAll("\n", " ")
    .replace(/("(?:[^"\\]|\\.)*")| ?([=~<>]=|[-+*/%=<>,(){}[\]]) ?/g, "$1$2");
}

const standInsFor = (names: string[]): string => names.map((name) => `own.${name}`).join();
const OWN_RESULT = oneLine(ownResultLua);

/** A function's library has no KEYS and ARGV, and asking for them is an error. */
const sealedWith = (names: string[]): string =>
  oneLine(sealedLua, { SHADOWED: names.join(), VALUES: standInsFor(names) });
/** What the runtime on one node shares with that of a script in steps. */
export const SHARED_LUA = {
  NAMES: oneLine(namesLua),
  RAISE: oneLine(raiseLua),
  ONE_LINE: oneLine(oneLineLua),
  SEALED: sealedWith(ALL_SHADOWED),
};

/** A user's code with the insertions that the runtime needs. */
export interface Code {
  text: string;
  sealed: boolean;
  /** The commands that it spells out whose keys come first, each with its `simpleCodeOf`. */
  simple: Map<string, number>;
}

/** A function that gives the code as a function, once it has the stand-ins. */
export function chunkOf({ text }: Code, isLibrary: boolean): string {
  return `local ${isLibrary ? ALL_SHADOWED.slice(0, -2) : ALL_SHADOWED}=... return function(...) ${text}\nend`;
}

/** Whether the proxy has made the text. */
export function isForm(text: string): boolean {
  return text.includes(OWN_RESULT) || text.includes(BARE_START);
}

export function isChunk(text: string): boolean {
  return text.startsWith(`local ${ALL_SHADOWED}=...`);
}

/** The shebang, if there is one, and the code from the end of that line on. */
export function splitShebang(text: string): [string, string] {
  const end = text.startsWith("#!") ? `${text}\n`.indexOf("\n") : 0;
  return [text.slice(0, end), text.slice(end)];
}

/** A function's name where its library has this digest. A call by it cannot meet a library that has been replaced. */
export function twinName(digest: string, mapped: boolean, name: string): string {
  return `${FUNCTION_PREFIX}${digest}${mapped ? "m" : "d"}_${name}`;
}
export const TWIN = new RegExp(`${FUNCTION_PREFIX}[0-9a-f]+[md]_`);

class Wrapper {
  readonly #cluster: boolean;
  readonly #general: string;
  readonly #libraryStart: string;
  readonly #loadTimeFields: string[];

  constructor({ mapping, catalog, facts }: ProxyContext) {
    this.#cluster = mapping.layout.cluster;
    this.#general = mapping.transparent
      ? oneLine(transparentLua)
      : oneLine(mappedLua, { COMMANDS: commandList(catalog) });
    this.#libraryStart = (mapping.transparent ? TRANSPARENT_START : MAPPING_START) + VERSION;
    this.#loadTimeFields = facts.server === "valkey" ? [...LOAD_TIME_FIELDS, ...VALKEY_FIELDS] : LOAD_TIME_FIELDS;
  }

  /** For a script that needs no mapping on a cluster: its last key is a guard. */
  direct(shebang: string, code: string, returnsErrors: boolean): string {
    if (!returnsErrors) return `${shebang}${afterFirstLine(shebang, code, BARE_START)}\nend`;
    return `${shebang}${afterFirstLine(shebang, code, "KEYS[#KEYS]=nil local result=(function(...) ")}\nend)() ${OWN_RESULT} return result`;
  }

  mapped(shebang: string, code: Code): string {
    const start = `${this.#preamble(code, "")}return __slotless(function(...) `;
    return `${shebang}${afterFirstLine(shebang, code.text, start)}\nend,KEYS,ARGV)`;
  }

  runner(shebang: string): string {
    const runtime = this.#runtime({ text: "", sealed: true, simple: new Map() }, SHARED_LUA.SEALED);
    return `${shebang}${shebang && "\n"}${runtime} ${oneLine(runnerLua)}`;
  }

  /** A library from another kind of backend, or from an earlier release, is wrapped in another way. */
  hasWrapped(library: string): boolean {
    return splitShebang(library)[1].startsWith(this.#libraryStart, 1);
  }

  library(shebang: string, code: Code, digest: string): string {
    const registration = oneLine(registerLua, {
      COPY_FIELDS: this.#loadTimeFields.map((field) => `api.${field}=redis.${field}`).join(" "),
      OWN_RESULT,
      GUARDS: Number(this.#cluster),
      DIRECT_NAME: twinName(digest, false, ""),
      MAPPED_NAME: twinName(digest, true, ""),
    });
    const start = this.#libraryStart + this.#preamble({ ...code, sealed: true }, registration) + END;
    return shebang + afterFirstLine(shebang, code.text, start);
  }

  #runtime({ sealed, simple }: Code, SEALED: string): string {
    return oneLine(nodeLua, {
      ...SHARED_LUA,
      SIMPLE: Array.from(simple, ([name, code]) => `["${name}"]=${code}`).join(),
      GENERAL: this.#general,
      RIGHTS: oneLine(rightsLua),
      OPENING: sealed ? oneLine(openSealedLua, { SEALED }) : oneLine(openPlainLua),
      OWN_RESULT,
    });
  }

  #preamble(code: Code, more: string): string {
    const names = code.sealed ? SEALED : SHADOWED;
    const body = `${this.#runtime(code, sealedWith(SEALED))} ${more} return run,${standInsFor(names)}`;
    return `local __slotless,${names}=(function() ${body} end)() `;
  }
}

/** Behind a shebang the code starts with that line's end. */
function afterFirstLine(shebang: string, code: string, start: string): string {
  return shebang === "" ? start + code : `\n${start}${code.slice(1)}`;
}

export const wrapperOf = perWorker((proxy) => new Wrapper(proxy));

function withoutInsertions(code: string): string {
  return code.replaceAll(NO_TAIL_CALL, "").replaceAll(AS_GLOBAL, "");
}

/** The text that the user sent, from any form of it. */
export function unwrapScript(text: string): string {
  const wrapped =
    /(?:local __slotless,.*? return __slotless\(|KEYS\[#KEYS\]=nil local result=\(|local redis,server,\S+=\.\.\. return )function\(\.\.\.\) (.*)\nend(?:[,)][^\n]*)?$/s;
  if (text.includes(BARE_START)) return text.replace(BARE_START, "").replace(/\nend ?$/, "");
  return text.replace(wrapped, (_, code: string) => withoutInsertions(code));
}

/** The text that the user loaded. */
export function unwrapLibrary(text: string): string {
  const [shebang, code] = splitShebang(text);
  if (!code.startsWith(MAPPING_START, 1) && !code.startsWith(TRANSPARENT_START, 1)) return text;
  return `${shebang}\n${withoutInsertions(code.slice(code.indexOf(END) + END.length))}`;
}
