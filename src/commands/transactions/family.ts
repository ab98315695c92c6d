import type { Family } from "../policy.ts";

export const transactionCommands: Family = { policies: {} };
