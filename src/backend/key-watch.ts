import { error } from "../resp/replies.ts";
import type { Reply } from "../resp/reply.ts";
import type { Backend } from "./backend.ts";
import { isOutcomeUnknown, notRun } from "./failures.ts";
import type { Node } from "./node.ts";
import { PrivateLink } from "./private-link.ts";
import { isDenial } from "./redirect.ts";

/** For so long a node's denial of CLIENT TRACKING is repeated without asking it again. */
const DENIAL_MS = 1000;
const NO_TRACKING = error("NOPERM the backend's user lacks +client|tracking, which the proxy needs to watch a key");

export interface Watcher {
  /** Called once for each key that it watches, and then no more until it watches that key again. */
  onChange(storedKey: string): void;
}

/** A key from its first watcher until its next change. */
interface Watched {
  watchers: Set<Watcher>;
  /** A node has been asked for it, and will report that change. */
  armed: boolean;
}

function notify({ watchers }: Watched, key: string): void {
  for (const watcher of watchers) watcher.onChange(key);
}

/**
 * Hears of the next change to a key, by any writer, through Redis's client tracking: one link for each node.
 * It may call back when nothing changed. It is silent on consumer groups and SWAPDB, and late on expiry.
 */
export class KeyWatch {
  readonly #backend: Backend;
  readonly #links = new Map<Node, Map<number, PrivateLink>>();
  readonly #armed = new WeakSet<PrivateLink>();
  /** The links that have been sent CLIENT TRACKING ON, with its error if it drew one. */
  readonly #tracking = new WeakMap<PrivateLink, { failure: Reply | null; retryAt: number }>();
  #watched = new Map<string, Watched>();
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
    const watched = this.#watched.getOrInsertComputed(storedKey, () => ({ watchers: new Set(), armed: false }));
    watched.watchers.add(watcher);
    const node = this.#backend.ownerOf(slot);
    const link = node?.downSince === 0 ? this.#links.get(node)?.get(backendDatabase) : undefined;
    if (link === undefined || !this.#armed.has(link)) return this.#armWithRetries(slot, backendDatabase, storedKey);
    return new Promise((resolve) =>
      link.send(["PTTL", storedKey], (ttl) => {
        watched.armed ||= !ttl.isError;
        resolve(ttl.isError ? this.#armWithRetries(slot, backendDatabase, storedKey) : ttl);
      }),
    );
  }

  /** As `watch`, for a key that a node watches already. Otherwise false, with nothing done. */
  join(storedKey: string, watcher: Watcher): boolean {
    const watched = this.#watched.get(storedKey);
    // A key of a migrating slot may come into being on another node than the one that was asked.
    if (watched?.armed !== true || !this.#backend.router.calm) return false;
    watched.watchers.add(watcher);
    return true;
  }

  unwatch(storedKey: string, watcher: Watcher): void {
    const watchers = this.#watched.get(storedKey)?.watchers;
    if (watchers?.delete(watcher) && watchers.size === 0) this.#watched.delete(storedKey);
  }

  #armWithRetries(slot: number, backendDatabase: number, storedKey: string): Promise<Reply> {
    return this.#backend.retryOnPrimary(slot, async (node, asking) => {
      const link = this.#linkTo(node, backendDatabase);
      const tracking = this.#track(link);
      if (tracking.failure !== null) return tracking.failure;
      if (asking) link.send(["ASKING"], node.onAskingReply);
      const reply = await new Promise<Reply>((resolve) =>
        link.send(["PTTL", storedKey], (ttl) => {
          const outcome = tracking.failure ?? ttl;
          if (!outcome.isError) this.#armed.add(link);
          resolve(outcome);
        }),
      );
      return isOutcomeUnknown(reply) ? notRun(`lost the link to ${node.label}`) : reply;
    });
  }

  /** It is no part of the handshake: a denial would close the link, and be retried like an outage. */
  #track(link: PrivateLink): { failure: Reply | null } {
    const known = this.#tracking.get(link);
    if (known !== undefined && (known.failure === null || performance.now() < known.retryAt)) return known;
    const tracking = { failure: null as Reply | null, retryAt: 0 };
    this.#tracking.set(link, tracking);
    link.send(["CLIENT", "TRACKING", "ON"], (reply) => {
      if (!reply.isError) return;
      const denied = isDenial(reply.text);
      tracking.failure = denied ? NO_TRACKING : reply.detach();
      if (denied) tracking.retryAt = performance.now() + DENIAL_MS;
    });
    return tracking;
  }

  #linkTo(node: Node, database: number): PrivateLink {
    const links = this.#links.getOrInsertComputed(node, () => new Map());
    return links.getOrInsertComputed(database, () => {
      const link = new PrivateLink(this.#backend, node, { protocol: 3, database });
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
      const watched = this.#watched.get(key);
      if (watched === undefined) continue;
      this.#watched.delete(key);
      notify(watched, key);
    }
  }

  #reset(): void {
    const all = this.#watched;
    this.#watched = new Map();
    for (const listener of this.#resetListeners) listener();
    for (const [key, watched] of all) notify(watched, key);
  }
}
