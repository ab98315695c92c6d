import { dirname, resolve } from "node:path";
import { parse, TomlError } from "smol-toml";
import { ConfigError } from "./config-error.ts";
import { readText } from "./read-text.ts";

/** Mistakes that cannot be seen, or that an editor made. */
const UNSEEN: [RegExp, string][] = [
  [/\r./, "lines must end with LF or CRLF, not with CR alone"],
  [/[^\S \t\r]|\u200b/, "it has a no-break or invisible space: type a plain one"],
  [/[\u2018\u2019\u201c-\u201e]/, 'it has curly quotes: type plain ones, as in bind = "::1"'],
];
const USUAL_FORM = 'lines look like port = 6379 or bind = "::1"';

/** A parsed TOML file that can say where a key is. */
export class ConfigFile {
  readonly values: Record<string, unknown>;
  readonly #path: string;
  readonly #lines: string[];

  constructor(path: string) {
    const text = readText({ path, label: "the config file" });
    this.#path = path;
    this.#lines = text.split("\n");
    try {
      this.values = parse(text);
    } catch (error) {
      if (!(error instanceof TomlError)) throw error;
      // The rest of the message quotes the lines around the mistake, passwords included.
      const [cause] = error.message.split("\n");
      const line = this.#lines[error.line - 1] ?? "";
      const advice = UNSEEN.find(([pattern]) => pattern.test(line))?.[1] ?? USUAL_FORM;
      throw new ConfigError(`${path}:${error.line}: ${cause} (${advice})`);
    }
  }

  /** A path in the file is relative to the file. */
  resolve(path: string): string {
    return resolve(dirname(this.#path), path);
  }

  /** "file:line" of a nested key, or of as much of it as the file has. The parser keeps no positions. */
  locate(...keys: string[]): string {
    let found = -1;
    for (const [depth, key] of keys.entries()) {
      const pattern = new RegExp(`^(?:[^#=]*[.[]|[^#]*[{,])?\\s*["']?${RegExp.escape(key)}["']?\\s*[=.\\]]`);
      const next = this.#lines.findIndex((line, index) => index >= found && pattern.test(line));
      if (next === -1 || this.#opensAnotherTable(found, next, depth)) break;
      found = next;
    }
    return found === -1 ? this.#path : `${this.#path}:${found + 1}`;
  }

  /** A key that one account lacks must not be found in the next. */
  #opensAnotherTable(from: number, to: number, depth: number): boolean {
    return depth > 1 && this.#lines.slice(from + 1, to).some((line) => line.trimStart().startsWith("["));
  }
}
