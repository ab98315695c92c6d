import { MARKER } from "./stored-names.ts";

/**
 * Goes before what a client publishes on a channel where nodes send notifications. Every node repeats such a message,
 * and it holds no stored name, so it must be told apart from theirs.
 */
export const PUBLISHED = `${MARKER}m:`;
