import { isNotRun } from "../../backend/failures.ts";
import type { Node } from "../../backend/node.ts";
import { OK } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import type { ProxyContext } from "../proxy-context.ts";
import { Feed, type FeedOwner } from "./feed.ts";
import { type Handover, type Handovers, handoversOf } from "./handovers.ts";
import { isNotification } from "./notifications.ts";
import { Overlap } from "./overlap.ts";
import { EVERYWHERE, type Message, type Source } from "./source.ts";

const FIRST_RETRY_MS = 10;
export const LAST_RETRY_MS = 100;

function isPrimary(node: Node): boolean {
  return node.shard.primary === node && !node.retired;
}

/** Keeps one client's sources on the nodes where they belong, and lets one copy of each message through. */
export class Feeds implements FeedOwner {
  readonly #proxy: ProxyContext;
  readonly #handovers: Handovers;
  readonly #deliver: (node: Node, message: Message) => void;
  readonly #sources = new Map<string, Source>();
  readonly #feeds = new Map<Node, Feed>();
  readonly #overlaps = new Map<Handover, Overlap>();
  readonly #follower = (): void => this.#follow();
  #retry: NodeJS.Timeout | undefined;
  #retryMs = FIRST_RETRY_MS;

  constructor(proxy: ProxyContext, deliver: (node: Node, message: Message) => void) {
    this.#proxy = proxy;
    this.#deliver = deliver;
    this.#handovers = handoversOf(proxy);
    this.#handovers.followers.add(this.#follower);
  }

  /** Resolves with OK once it is in force, or with the reason why it is not. It is kept until `remove` either way. */
  async add(source: Source): Promise<Reply> {
    const { backend } = this.#proxy;
    this.#sources.set(source.id, source);
    const attempt = (node: Node): Promise<Reply> => this.#addOn(node, source);
    if (source.slot !== EVERYWHERE) return backend.persist(source.slot, attempt);
    // A shard that is down publishes nothing, and gets the subscription when it is back.
    const up = this.#homesOf(source).filter((node) => node.downSince === 0);
    const outcomes = await Promise.all(up.map(attempt));
    const refusal = outcomes.find((outcome) => outcome.isError && !isNotRun(outcome));
    if (up.length < backend.shards.length) this.onMissing(false);
    return refusal ?? (outcomes.includes(OK) ? OK : backend.persist(backend.anyShard(), attempt));
  }

  /** Resolves once no node that can be reached counts it, and its last messages are delivered. */
  async remove(source: Source): Promise<void> {
    this.#sources.delete(source.id);
    const feeds = [...this.#feeds.values()].filter((feed) => feed.remove(source));
    await Promise.all(feeds.map((feed) => feed.node.downSince === 0 && feed.settled()));
  }

  close(): void {
    this.#handovers.followers.delete(this.#follower);
    this.#sources.clear();
    this.#overlaps.clear();
    clearTimeout(this.#retry);
    for (const feed of this.#feeds.values()) feed.close();
  }

  onMessage({ node }: Feed, message: Message): void {
    const { mapping } = this.#proxy;
    let counts: boolean;
    let handover: Handover | undefined;
    // These stay within their shard. Anything else reaches every node of a cluster.
    const withinShard = message.kind === "sharded" || isNotification(mapping, message);
    if (withinShard) {
      counts = isPrimary(node);
      handover = this.#handovers.failoverOf(node);
    } else {
      const slot = mapping.slotOfChannel(message.channel);
      counts = this.#handovers.ownerOf(slot) === node;
      handover = this.#handovers.ofSlot(slot);
    }
    if (handover !== undefined) {
      const deliver = (): void => this.#deliver(node, message);
      const onOld = this.#feeds.get(handover.from)?.holds(message.sourceId) === true;
      const overlap = this.#overlaps.get(handover) ?? (onOld ? this.#beginOverlap(handover) : undefined);
      if (overlap !== undefined && node === handover.from) return overlap.fromOld(message, deliver);
      if (overlap !== undefined && counts) return overlap.fromNew(message, deliver, onOld, !withinShard);
    }
    if (counts) this.#deliver(node, message);
  }

  onMissing(atOnce: boolean): void {
    if (this.#sources.size === 0) return;
    if (atOnce) this.#retryMs = FIRST_RETRY_MS;
    else if (this.#retry !== undefined) return;
    clearTimeout(this.#retry);
    this.#retry = setTimeout(
      () => {
        this.#retry = undefined;
        if (!atOnce) this.#retryMs = Math.min(this.#retryMs * 2, LAST_RETRY_MS);
        this.#follow();
      },
      atOnce ? 0 : this.#retryMs,
    );
  }

  onEnded({ node }: Feed): void {
    this.#feeds.delete(node);
    for (const [{ from }, overlap] of this.#overlaps) if (from === node) overlap.switchOver(false);
  }

  #beginOverlap(handover: Handover): Overlap | undefined {
    if (handover.phase !== "overlap") return undefined;
    // When slots move on at once, what was held back from their last owner goes first.
    for (const [{ to }, earlier] of this.#overlaps) if (to === handover.from) earlier.switchOver(true);
    return this.#overlaps.getOrInsert(handover, new Overlap(handover));
  }

  async #addOn(node: Node, source: Source): Promise<Reply> {
    if (!this.#sources.has(source.id)) return OK;
    const feed = this.#feedOn(node);
    feed.add(source);
    await feed.settled();
    return feed.holds(source.id) ? OK : feed.failure;
  }

  #feedOn(node: Node): Feed {
    return this.#feeds.getOrInsertComputed(node, () => new Feed(this.#proxy, node, this));
  }

  #homesOf({ slot }: Source): Node[] {
    if (slot === EVERYWHERE) return this.#proxy.backend.shards.map((shard) => shard.primary);
    const owner = this.#handovers.ownerOf(slot);
    return owner === null ? [] : [owner];
  }

  #belongs(source: Source, node: Node): boolean {
    const everywhere = source.slot === EVERYWHERE;
    if (everywhere ? isPrimary(node) : this.#handovers.ownerOf(source.slot) === node) return true;
    const handover = everywhere ? this.#handovers.failoverOf(node) : this.#handovers.ofSlot(source.slot);
    return handover?.from === node && handover.phase === "overlap";
  }

  #follow(): void {
    for (const [handover, overlap] of this.#overlaps) {
      if (handover.phase !== "overlap") overlap.switchOver(!handover.isFailover);
      if (handover.phase === "over") this.#overlaps.delete(handover);
    }
    for (const feed of this.#feeds.values()) {
      for (const source of feed.sources) if (!this.#belongs(source, feed.node)) feed.remove(source);
    }
    for (const source of this.#sources.values()) {
      for (const node of this.#homesOf(source)) {
        if (node.downSince === 0 && !node.retired) this.#feedOn(node).add(source);
        else this.onMissing(false);
      }
    }
  }
}
