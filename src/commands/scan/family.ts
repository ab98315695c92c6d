import type { Family } from "../policy.ts";

export const scanCommands: Family = { policies: {} };
