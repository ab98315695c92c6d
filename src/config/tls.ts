import { parseBackends } from "./backend-url.ts";
import { ConfigError } from "./config-error.ts";
import type { ParameterName, Settings } from "./parameters.ts";
import { readText } from "./read-text.ts";

/** Certificates and keys are PEM text. A part that is not configured is absent. */
export interface TlsOptions {
  cert?: string;
  key?: string;
  ca?: string;
  requestCert?: boolean;
  rejectUnauthorized: boolean;
}

type FileParameter = Extract<ParameterName, `${string}_file`>;

/** Options for the clients' listener, or undefined when it serves plaintext. */
export function listenerTls(settings: Settings): TlsOptions | undefined {
  requireWith(settings, "tls_ca_file", "tls_cert_file");
  const identity = readIdentity(settings, "tls_cert_file", "tls_key_file");
  if (identity === undefined) return undefined;
  const verifiesClients = settings.tls_ca_file !== "";
  return {
    ...identity,
    ...readAuthority(settings, "tls_ca_file"),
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
    ...readIdentity(settings, "backend_tls_cert_file", "backend_tls_key_file"),
    ...readAuthority(settings, "backend_tls_ca_file"),
    rejectUnauthorized: settings.backend_tls_verify,
  };
}

function requireWith(settings: Settings, given: FileParameter, needed: FileParameter): void {
  if (settings[given] !== "" && settings[needed] === "") throw new ConfigError(`${given} needs ${needed} as well`);
}

function readIdentity(settings: Settings, certName: FileParameter, keyName: FileParameter) {
  requireWith(settings, certName, keyName);
  requireWith(settings, keyName, certName);
  if (settings[certName] === "") return undefined;
  const [cert, certificate] = readPem(settings, certName, "certificate", parseCertificate);
  const [key, privateKey] = readPem(settings, keyName, "private key without a passphrase", (pem) =>
    crypto().createPrivateKey(pem),
  );
  if (!certificate.checkPrivateKey(privateKey)) throw new ConfigError(`${keyName} is not the key of ${certName}`);
  return { cert, key };
}

function readAuthority(settings: Settings, name: FileParameter): { ca?: string } {
  return settings[name] === "" ? {} : { ca: readPem(settings, name, "certificate", parseCertificate)[0] };
}

/** Parsing here turns a bad file into an error at start or reload, and not at each handshake. */
function readPem<T>(settings: Settings, name: FileParameter, content: string, parse: (pem: string) => T): [string, T] {
  const pem = readText(settings[name], name);
  try {
    return [pem, parse(pem)];
  } catch {
    throw new ConfigError(`${name} ${settings[name]} holds no PEM ${content}`);
  }
}

/** Loaded on use: it costs each thread memory, and most deployments have no TLS. */
const crypto = () => process.getBuiltinModule("node:crypto");
const parseCertificate = (pem: string) => new (crypto().X509Certificate)(pem);
