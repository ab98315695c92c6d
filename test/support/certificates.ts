import { mkdtempSync } from "node:fs";
import { join } from "node:path";
import { $ } from "bun";

/** A new authority in `parent`, and a certificate from it for servers and clients alike. Gives the three paths. */
export async function makeCertificates(parent, names = "DNS:localhost,IP:127.0.0.1,IP:::1") {
  const folder = mkdtempSync(join(parent, "tls-"));
  const [ca, caKey, cert, key] = ["ca.crt", "ca.key", "leaf.crt", "leaf.key"].map((name) => join(folder, name));
  const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2".split(" ");
  const extensions = ["-addext", `subjectAltName=${names}`, "-addext", "basicConstraints=CA:FALSE"];
  await $`openssl ${request} -subj /CN=authority -keyout ${caKey} -out ${ca}`.quiet();
  await $`openssl ${request} -subj /CN=leaf -CA ${ca} -CAkey ${caKey} ${extensions} -keyout ${key} -out ${cert}`.quiet();
  return { ca, cert, key };
}
