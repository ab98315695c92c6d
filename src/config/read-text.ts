import { readFileSync } from "node:fs";
import { ConfigError } from "./config-error.ts";

/** A file that the operator named. Errors call it `label`. */
export interface NamedFile {
  path: string;
  label: string;
  /** It holds a key or a password, which may have been pasted in place of its path. */
  secret?: boolean;
}

/** What a URL with its password, or a PEM text with its key, has and a path seldom does. */
const PASTED = /[\n@]|-----|[^/]{256}/;

/** The file's text, without a BOM. */
export function readText({ path, label, secret }: NamedFile): string {
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(readFileSync(path));
  } catch (error) {
    // The rest of the system's message repeats the path.
    const cause = error instanceof TypeError ? "it is not UTF-8 text" : (error as Error).message.split(",")[0];
    const hidden = secret || PASTED.test(path);
    throw new ConfigError(`cannot read ${label}${hidden ? "" : ` ${path}`}: ${cause}`);
  }
}
