import { startProxy } from "./proxy.ts";
import { relayCluster } from "./relay.ts";
import { startCluster } from "./servers.ts";

/** A cluster, a relay before each of its primaries, and a proxy that reaches them through the relays. */
export async function startRelayed(clusterOptions = {}, proxyParameters = {}) {
  const parts = new AsyncDisposableStack();
  try {
    const cluster = parts.use(await startCluster(clusterOptions));
    const relays = parts.use(await relayCluster(cluster));
    const proxy = parts.use(await startProxy(relays[0], proxyParameters));
    const stop = () => parts.disposeAsync();
    return { cluster, relays, proxy, stop, [Symbol.asyncDispose]: stop };
  } catch (failure) {
    await parts.disposeAsync();
    throw failure;
  }
}
