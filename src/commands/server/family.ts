import type { Family } from "../policy.ts";

export const serverCommands: Family = { policies: {} };
