import type { Family } from "../policy.ts";

export const blockingCommands: Family = { policies: {} };
