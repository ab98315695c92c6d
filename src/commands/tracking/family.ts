import type { Family } from "../policy.ts";

export const trackingCommands: Family = { policies: {} };
