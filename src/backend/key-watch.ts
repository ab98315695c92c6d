import type { Reply } from "../resp/reply.ts";
import type { Backend } from "./backend.ts";
import { isOutcomeUnknown, notRun } from "./failures.ts";
import type { Node } from "./node.ts";
import { PrivateLink } from "./private-link.ts";

export interface Watcher {
  /** Called once for each key that it watches, and then no more until it watches that key again. */
  onChange(storedKey: string): void;
}

/**
 * Hears of the next change to a key, by any writer, through Redis's client tracking: one link for each node.
 * It may call back when nothing changed. It is silent on consumer groups and SWAPDB, and late on expiry.
 */
export class KeyWatch {
  readonly #backend: Backend;
  readonly #links = new Map<Node, Map<number, PrivateLink>>();
  readonly #armed = new WeakSet<PrivateLink>();
  #watchers = new Map<string, Set<Watcher>>();
  readonly #resetListeners: (() => void)[] = [];

  constructor(backend: Backend) {
    this.#backend = backend;
    backend.onTopologyChange(() => this.#reset());
  }

  /** Called when everything may have changed (a flush, a lost link, a moved slot), before every watcher is. */
  onReset(listener: () => void): void {
    this.#resetListeners.push(listener);
  }

  /**
   * Resolves with the key's PTTL once the node is watching, so that no change after a later read can be missed.
   * It resolves with an error reply if it could not arm. Either way the watcher stays until it fires or is removed.
   */
  watch(slot: number, backendDatabase: number, storedKey: string, watcher: Watcher): Promise<Reply> {
    this.#watchers.getOrInsertComputed(storedKey, () => new Set()).add(watcher);
    return this.#backend.persist(slot, async (node, asking) => {
      const link = this.#linkTo(node, backendDatabase);
      if (asking) link.send(["ASKING"], () => {});
      const reply = await new Promise<Reply>((resolve) =>
        link.send(["PTTL", storedKey], (ttl) => {
          if (!ttl.isError) this.#armed.add(link);
          resolve(ttl);
        }),
      );
      return isOutcomeUnknown(reply) ? notRun(`lost the link to ${node.label}`) : reply;
    });
  }

  unwatch(storedKey: string, watcher: Watcher): void {
    const watchers = this.#watchers.get(storedKey);
    if (watchers?.delete(watcher) && watchers.size === 0) this.#watchers.delete(storedKey);
  }

  #linkTo(node: Node, database: number): PrivateLink {
    const links = this.#links.getOrInsertComputed(node, () => new Map());
    return links.getOrInsertComputed(database, () => {
      const handshake = [["CLIENT", "TRACKING", "ON"]];
      const link = new PrivateLink(this.#backend, node, { protocol: 3, database, handshake });
      link.onPush = (push) => this.#onInvalidation(push.elements()[1]);
      link.onLost = () => {
        links.delete(database);
        if (links.size === 0) this.#links.delete(node);
        // A link that never watched anything has missed nothing, and a reset would only bring the next one at once.
        if (this.#armed.has(link)) this.#reset();
      };
      return link;
    });
  }

  #onInvalidation(keys: Reply): void {
    if (keys.isNull) return this.#reset();
    for (const { text: key } of keys.elements()) {
      const watchers = this.#watchers.get(key);
      this.#watchers.delete(key);
      for (const watcher of watchers ?? []) watcher.onChange(key);
    }
  }

  #reset(): void {
    const all = this.#watchers;
    this.#watchers = new Map();
    for (const listener of this.#resetListeners) listener();
    for (const [key, watchers] of all) for (const watcher of watchers) watcher.onChange(key);
  }
}
