import type { Family } from "../policy.ts";

export const scriptCommands: Family = { policies: {} };
