import type { Family } from "../policy.ts";

export const algebraCommands: Family = { policies: {} };
