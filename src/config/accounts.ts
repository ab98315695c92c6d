import * as z from "zod/mini";
import { ConfigError } from "./config-error.ts";
import type { ConfigFile } from "./config-file.ts";
import { type Account, findParameter, ROLES } from "./parameters.ts";
import { readText } from "./read-text.ts";

const sha256 = (password: string): string => Bun.CryptoHasher.hash("sha256", password, "hex");

const QUOTED = "must be text in quotes, and not empty";
const HEX = "must be 64 hexadecimal digits in quotes";
const someText = z.optional(z.string(QUOTED).check(z.minLength(1, QUOTED)));

const accountSchema = z.strictObject(
  {
    password: someText,
    password_sha256: z.optional(z.string(HEX).check(z.regex(/^[\da-f]{64}$/i, HEX))),
    password_file: someText,
    role: z.enum(ROLES, `must be one of ${ROLES.join(", ")}`),
  },
  "must be a table, written [accounts.NAME]",
);

/** Reads the file's [accounts.NAME] tables. */
export function readAccounts(file: ConfigFile): Account[] {
  const tables = z.record(z.string(), z.unknown()).safeParse(file.values.accounts ?? {});
  if (!tables.success) throw new ConfigError(`${file.locate("accounts")}: write each account as [accounts.NAME]`);
  return Object.entries(tables.data).map(([name, table]) => readAccount(file, name, table));
}

function readAccount(file: ConfigFile, name: string, table: unknown): Account {
  function fail(problem: string, ...keys: string[]): never {
    throw new ConfigError(
      `${file.locate("accounts", name, ...keys)}: ${["accounts", name, ...keys].join(".")} ${problem}`,
    );
  }

  // `AUTH user:password` ends the name at the first colon.
  if (!/^[^\s:\p{Cc}]+$/u.test(name)) fail("needs a name without spaces or colons");

  const parsed = accountSchema.safeParse(table);
  if (!parsed.success) {
    const { issues } = parsed.error;
    const [unknown] = issues.flatMap((issue) => (issue.code === "unrecognized_keys" ? issue.keys : []));
    if (unknown === undefined) fail(issues[0].message, ...issues[0].path.map(String));
    if (findParameter(unknown)) fail("is a parameter: move it above the first [accounts.NAME] line", unknown);
    fail(`is unknown: an account has ${Object.keys(accountSchema.shape).join(", ")}`, unknown);
  }

  const { role, password, password_sha256: digest, password_file: passwordFile } = parsed.data;
  if ([password, digest, passwordFile].filter((source) => source !== undefined).length !== 1) {
    fail("needs exactly one of password, password_sha256 and password_file");
  }
  const label = `accounts.${name}.password_file`;
  const fromFile =
    passwordFile && readText({ path: file.resolve(passwordFile), label, secret: true }).replace(/[\r\n]+$/, "");
  const passwordSha256 = digest?.toLowerCase() ?? sha256(password ?? fromFile ?? "");
  if (passwordSha256 === sha256("")) fail("has an empty password");
  return { name, passwordSha256, role };
}
