import { readFileSync } from "node:fs";
import { ConfigError } from "./config-error.ts";

/** The file's text, without a BOM. Errors call the file `label`. */
export function readText(file: string, label: string): string {
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(readFileSync(file));
  } catch (error) {
    // The system's message repeats the path, which may be a key or a password pasted in place of one.
    const cause = error instanceof TypeError ? "it is not UTF-8 text" : (error as Error).message.split(",")[0];
    throw new ConfigError(`cannot read ${label}${/[\n@]/.test(file) ? "" : ` ${file}`}: ${cause}`);
  }
}
