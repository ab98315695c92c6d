import type { Family } from "../policy.ts";

export const pubsubCommands: Family = { policies: {} };
