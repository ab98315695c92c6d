// A user's script or library as the proxy reads it, once.
import type { Catalog } from "../session/catalog.ts";
import { ANY_ROUTINE, Program } from "./analysis/program.ts";
import { Profile } from "./analysis/usage.ts";
import { ALL_SHADOWED, AS_GLOBAL, type Code, NO_TAIL_CALL, splitShebang } from "./runtime/wrap.ts";

/** One script, or one function of a library. */
export interface Callable {
  readonly source: Source;
  /** Null for a script. */
  readonly functionName: string | null;
  readonly profile: Profile;
  /** Null for a script with no shebang. */
  readonly flags: string[] | null;
  /** How often it has kept to its slot in steps, where it might have left. Never enough once it has left. */
  stays: number;
}

export function shaOf(text: string): string {
  return Bun.SHA1.hash(Buffer.from(text, "latin1"), "hex");
}

function withInsertions(code: string, insertions: [at: number, text: string][]): string {
  let copied = 0;
  let result = "";
  for (const [at, text] of insertions.sort(([a], [b]) => a - b)) {
    result += code.slice(copied, at) + text;
    copied = at;
  }
  return result + code.slice(copied);
}

export class Source {
  readonly sha: string;
  readonly shebang: string;
  readonly code: Code;
  /** It is Lua as far as the parser can tell. If a node compiles it all the same, it may do anything. */
  readonly parses: boolean;
  readonly isRandom: boolean;
  /** Its answers depend on the user, whom no node knows. */
  readonly asksRights: boolean = false;
  /** It must not run without the runtime, which keeps its errors on one line. */
  readonly quotesInErrors: boolean = true;
  readonly returnsErrors: boolean = true;
  /** By lower-case function name, or under "" for a script. */
  readonly #profiles = new Map<string, Profile>();
  readonly #catalog: Catalog;

  constructor(
    catalog: Catalog,
    readonly text: string,
    readonly isLibrary: boolean,
  ) {
    const [shebang, code] = splitShebang(text);
    this.#catalog = catalog;
    this.sha = shaOf(text);
    this.shebang = shebang;
    this.code = { text: code, sealed: true, simple: new Map() };
    try {
      // The parser would take a second shebang for a comment.
      const program = new Program(code.startsWith("#") ? "#" : code);
      const assignments = program.assignmentsTo(ALL_SHADOWED);
      const routines = isLibrary ? program.functions() : new Map([["", program.script()]]);
      for (const [name, routine] of routines) this.#profiles.set(name, new Profile(routine, catalog));
      const named = isLibrary ? new Profile(program.script(), catalog) : this.profileOf("");
      this.code = {
        text: withInsertions(code, [
          ...program.tailCalls.map((at): [number, string] => [at, NO_TAIL_CALL]),
          ...assignments.map((at): [number, string] => [at, AS_GLOBAL]),
        ]),
        sealed: program.reflects || program.asksRights || assignments.length > 0,
        simple: named.simple,
      };
      this.isRandom = program.isRandom;
      this.asksRights = program.asksRights;
      this.quotesInErrors = program.quotesInErrors;
      this.returnsErrors = program.returnsErrors;
      this.parses = true;
    } catch (thrown) {
      if (!(thrown instanceof SyntaxError || thrown instanceof RangeError)) throw thrown;
      this.#profiles.clear();
      this.isRandom = true;
      this.parses = false;
    }
  }

  profileOf(lowerCaseName: string): Profile {
    return this.#profiles.getOrInsertComputed(lowerCaseName, () => new Profile(ANY_ROUTINE, this.#catalog));
  }
}
