/**
 * Adds what may cure it to the error of a first connection, since a mistake about TLS looks like a network fault.
 * `authority` is the option that names the certificate authority.
 */
export function withTlsAdvice(message: string, tls: boolean, authority: string): string {
  if (!tls) return message.includes("ECONNRESET") ? `${message} (if it serves only TLS, use rediss://)` : message;
  if (message.includes("ETIMEDOUT")) return `${message} (if it does not serve TLS, use redis://)`;
  const unknownSigner = /self.signed certificate|unable to (verify|get)/.test(message);
  return unknownSigner ? `${message} (give the certificate of its authority in ${authority})` : message;
}
