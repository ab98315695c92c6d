import type { Family } from "../policy.ts";

export const moveCommands: Family = { policies: {} };
