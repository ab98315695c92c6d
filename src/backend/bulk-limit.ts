const DEFAULT_MAX_BULK_LENGTH = 512 * 1024 * 1024;

/** A node closes the connection that sends an argument past either of these. */
export const BULK_LIMITS = ["proto-max-bulk-len", "client-query-buffer-limit"];

export function longestArgument(config: Record<string, string | undefined>): number {
  const [bulk = DEFAULT_MAX_BULK_LENGTH, buffer = Number.POSITIVE_INFINITY] = BULK_LIMITS.map((name) => config[name]);
  // The buffer also holds the argument's line end.
  return Math.min(Number(bulk), Number(buffer) - 2);
}
