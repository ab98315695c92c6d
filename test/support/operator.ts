// What an operator does to a proxy: probe it, scrape it, and give it a file.
import { join } from "node:path";
import { freePort } from "../../src/cli/local/free-port.ts";
import { startProxy } from "./proxy.ts";
import { until } from "./until.ts";

export async function httpGet(port, path) {
  const response = await fetch(`http://127.0.0.1:${port}${path}`);
  return { status: response.status, text: await response.text() };
}

/** The samples by series, such as `slotless_commands_total{command="get"}`. */
export async function scrape(port) {
  const { text } = await httpGet(port, "/metrics");
  return Object.fromEntries([...text.matchAll(/^(\w\S*) (\S+)$/gm)].map(([, series, value]) => [series, +value]));
}

/** A proxy with a `metricsPort`, once it is ready. */
export async function startObserved(backend, parameters = {}, options = {}) {
  const metricsPort = await freePort();
  const proxy = await startProxy(backend, { ...parameters, metrics_port: metricsPort }, options);
  await proxy.logged("ready, in front of");
  return Object.assign(proxy, { metricsPort });
}

export function account(name, password, role = "admin") {
  return `[accounts.${name}]\npassword = "${password}"\nrole = "${role}"\n`;
}

export async function writeConfig({ sandbox }, text) {
  const path = join(sandbox.folder, `${crypto.randomUUID()}.toml`);
  await Bun.write(path, text);
  return path;
}

/** Sends SIGHUP, and gives what was logged up to its outcome. */
export function hangUp(proxy) {
  const from = proxy.log.length;
  proxy.signal("SIGHUP");
  return until(() => /reloaded.*\n/.test(proxy.log.slice(from)) && proxy.log.slice(from));
}

/** The options of a TLS client that trusts `ca`, and shows `cert` if given. All three are paths. */
export async function tlsClient({ ca, cert, key }) {
  const read = (path) => path && Bun.file(path).text();
  return { ca: await read(ca), cert: await read(cert), key: await read(key) };
}
