/** A mistake in what the operator gave. The message names the cause and never holds a password. */
export class ConfigError extends Error {
  override name = "ConfigError";
}
