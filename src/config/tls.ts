import { parseBackends } from "./backend-url.ts";
import { ConfigError } from "./config-error.ts";
import type { ParameterName, Settings } from "./parameters.ts";
import { readAuthority, readIdentity, requireWith } from "./pem.ts";
import type { NamedFile } from "./read-text.ts";

/** Certificates and keys are PEM text. A part that is not configured is absent. */
export interface TlsOptions {
  cert?: string;
  key?: string;
  ca?: string;
  requestCert?: boolean;
  rejectUnauthorized: boolean;
}

function fileOf(settings: Settings, name: Extract<ParameterName, `${string}_file`>): NamedFile {
  return { path: settings[name], label: name };
}

/** Options for the clients' listener, or undefined when it serves plaintext. */
export function listenerTls(settings: Settings): TlsOptions | undefined {
  const [authority, cert] = [fileOf(settings, "tls_ca_file"), fileOf(settings, "tls_cert_file")];
  requireWith(authority, cert);
  const identity = readIdentity(cert, fileOf(settings, "tls_key_file"));
  if (identity === undefined) return undefined;
  const verifiesClients = authority.path !== "";
  return {
    ...identity,
    ...readAuthority(authority),
    requestCert: verifiesClients,
    rejectUnauthorized: verifiesClients,
  };
}

/** Options for connections to the backend, or undefined when its URL asks for plaintext. */
export function backendTls(settings: Settings): TlsOptions | undefined {
  if (!parseBackends(settings.backend).tls) {
    const files = ["backend_tls_ca_file", "backend_tls_cert_file", "backend_tls_key_file"] as const;
    const unused = files.find((name) => settings[name] !== "");
    if (unused) throw new ConfigError(`${unused} is set, but the backend URL asks for plaintext: use rediss://`);
    return undefined;
  }
  return {
    ...readIdentity(fileOf(settings, "backend_tls_cert_file"), fileOf(settings, "backend_tls_key_file")),
    ...readAuthority(fileOf(settings, "backend_tls_ca_file")),
    rejectUnauthorized: settings.backend_tls_verify,
  };
}
