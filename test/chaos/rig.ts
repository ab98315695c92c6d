// Three shards with a replica each, a relay before every node, and two proxies of two workers.
import { startProxy } from "../support/proxy.ts";
import { startRelay } from "../support/relay.ts";
import { startCluster } from "../support/servers.ts";
import { SCRIPT } from "./operations.ts";

/** Short, so that a freeze can end on either side of it. */
export const BACKEND_TIMEOUT = 1000;

export function parametersFor({ cache, splitting }) {
  return { query_cache_enabled: Number(cache), read_write_splitting: Number(splitting) };
}

export class Rig {
  cluster;
  /** By node. */
  relays = new Map();
  /** Two promises, each of a proxy that is up or about to be. */
  proxies = [];
  /** Every proxy so far, for its log. */
  started = [];
  #stack = new AsyncDisposableStack();

  async start(modes) {
    // No fault lasts for the node timeout of 15 seconds, so the checker knows of every promotion.
    const cluster = this.#stack.use(await startCluster({ replicas: 1 }));
    this.cluster = cluster;
    for (const node of cluster.nodes) {
      const relay = this.#stack.use(await startRelay(node));
      this.relays.set(node, relay);
      node.args.push("--cluster-announce-port", relay.port);
      await node.call("CONFIG", "SET", "cluster-announce-port", relay.port);
    }
    await cluster.settle();
    cluster.ownerOf = (slot) => this.#ownerOf(slot);
    // A relay keeps all that it has passed on.
    const timer = setInterval(() => {
      for (const relay of this.relays.values()) relay.requests = "";
    }, 1000);
    this.#stack.defer(() => clearInterval(timer));
    this.proxies = modes.map((mode) => this.startProxy(mode));
    const [first] = await Promise.all(this.proxies);
    await first.call("SCRIPT", "LOAD", SCRIPT);
  }

  /** The cluster names its nodes by their relays' ports. */
  async #ownerOf(slot) {
    const ranges = await this.cluster.primaries[0].call("CLUSTER", "SLOTS");
    const [, , [, port]] = ranges.find(([first, last]) => first <= slot && slot <= last);
    return this.cluster.primaries.findIndex((node) => this.relays.get(node).port === port);
  }

  async startProxy(mode) {
    const seeds = [...this.relays.values()].map((relay) => relay.url);
    const parameters = { workers: 2, backend_timeout: BACKEND_TIMEOUT, query_cache_mode: 1, ...parametersFor(mode) };
    const proxy = this.#stack.use(await startProxy(seeds, parameters));
    this.started.push(proxy);
    return Object.assign(proxy, { id: this.started.length, mode, killed: false });
  }

  [Symbol.asyncDispose]() {
    return this.#stack.disposeAsync();
  }
}
