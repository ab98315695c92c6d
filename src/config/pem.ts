// Parsing here turns a bad file into an error at start or reload, and not at each handshake.
import type { X509Certificate } from "node:crypto";
import { ConfigError } from "./config-error.ts";
import { type NamedFile, readText } from "./read-text.ts";

/** Loaded on use: it costs each thread memory, and most deployments have no TLS. */
const crypto = () => process.getBuiltinModule("node:crypto");

export function firstCertificate(pem: string): X509Certificate {
  return new (crypto().X509Certificate)(pem);
}

function parseOr<T>(parse: () => T, { label, path }: NamedFile, problem: string): T {
  try {
    return parse();
  } catch {
    throw new ConfigError(`${label} ${path} ${problem}`);
  }
}

function readCertificates(file: NamedFile): string {
  const pem = readText(file);
  parseOr(() => firstCertificate(pem), file, "holds no PEM certificate");
  // A chain or a bundle that is read while it is being written is whole only at its start.
  for (const [index, block] of pem.split("-----BEGIN CERTIFICATE-----").slice(1).entries()) {
    const problem = `is cut short or damaged in its certificate ${index + 1}`;
    parseOr(() => firstCertificate(`-----BEGIN CERTIFICATE-----${block}`), file, problem);
  }
  return pem;
}

/** An empty path is a file that was not given. */
export function requireWith(given: NamedFile, needed: NamedFile): void {
  if (given.path !== "" && needed.path === "") throw new ConfigError(`${given.label} needs ${needed.label} as well`);
}

export function readAuthority(file: NamedFile): { ca?: string } {
  return file.path === "" ? {} : { ca: readCertificates(file) };
}

export function readIdentity(certFile: NamedFile, keyFile: NamedFile): { cert: string; key: string } | undefined {
  requireWith(certFile, keyFile);
  requireWith(keyFile, certFile);
  if (certFile.path === "") return undefined;
  const cert = readCertificates(certFile);
  const key = readText({ ...keyFile, secret: true });
  const problem = "holds no PEM private key without a passphrase";
  if (!firstCertificate(cert).checkPrivateKey(parseOr(() => crypto().createPrivateKey(key), keyFile, problem))) {
    throw new ConfigError(`${keyFile.label} is not the key of ${certFile.label} (of its first certificate)`);
  }
  return { cert, key };
}
