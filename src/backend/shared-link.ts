import { ShardCount, shardCell } from "../metrics/counters.ts";
import type { Reply } from "../resp/reply.ts";
import { type Call, REPLICA_LANE } from "./call.ts";
import { Link, type LinkOwner } from "./link.ts";
import type { Node } from "./node.ts";

/** Long enough for a demoted node that is alive to give its own last answers. */
export const DEMOTION_GRACE_MS = 500;

export interface CallHandler {
  onAnswer(call: Call, reply: Reply, node: Node): void;
  onLinkUp(): void;
  onLinkLost(link: SharedLink, written: Call[], unwritten: Call[]): void;
}

/** The link that all clients of a worker share for one node and lane. It reconnects by itself. */
export class SharedLink implements LinkOwner {
  /** When it was last known to work, or 0 while it does. Nothing may be sent while it is down. */
  downSince = 0;
  failure = "";
  #link: Link;
  readonly #handler: CallHandler;

  /** A new lane to a node that is already down does not start the wait afresh. */
  constructor(
    readonly node: Node,
    readonly lane: number,
    handler: CallHandler,
    sibling: SharedLink | undefined,
  ) {
    this.#handler = handler;
    this.downSince = sibling?.downSince ?? 0;
    this.failure = sibling?.failure ?? "";
    this.#link = this.#connect();
    // No sweep would ever close it.
    if (node.retired) {
      this.downSince ||= performance.now();
      queueMicrotask(() => this.close("it has left the backend"));
    }
  }

  get idle(): boolean {
    return this.#link.idle;
  }

  scatter(): Call[] {
    return this.#link.scatter();
  }

  send(call: Call): void {
    const { context, shard } = this.node;
    context.counters.add(shardCell(shard.index, ShardCount.calls_total));
    this.#link.send(call);
  }

  sweep(elapsedMs: number): void {
    const { node } = this;
    const replaced = node.retired || (node !== node.shard.primary && (this.lane & REPLICA_LANE) === 0);
    // Calls that wait on a former primary keep their slots fenced, although the new one is ready.
    const timeout = Math.min(node.context.settings.backend_timeout, replaced ? DEMOTION_GRACE_MS : Infinity);
    if (this.#link.closed) {
      this.#reconnect();
    } else if (this.#link.stalledFor(node.excused ? 0 : elapsedMs) >= timeout) {
      const frozen = this.#link.ready;
      // The other lanes would each take as long again to find out that the node has stopped.
      for (const link of frozen ? this.node.links : [this]) {
        if (link === this || link?.idle) link.close(`no reply for ${timeout} ms`, performance.now() - timeout);
      }
    }
  }

  /** A demoted primary may still owe answers to writes, and those are worth waiting for. */
  abandonReplicaReads(): void {
    if ((this.lane & REPLICA_LANE) !== 0 && !this.idle) this.close("it fails its health checks");
  }

  close(reason: string, since = performance.now()): void {
    this.downSince ||= since;
    this.#link.close(reason);
  }

  onReady(): void {
    if (this.downSince === 0) return;
    this.downSince = 0;
    this.#handler.onLinkUp();
  }

  onAnswer(call: Call, reply: Reply): void {
    this.#handler.onAnswer(call, reply, this.node);
  }

  onUnrequested(): boolean {
    return false;
  }

  onClose(reason: string, written: Call[], unwritten: Call[]): void {
    const firstFailure = this.downSince === 0;
    this.downSince ||= performance.now();
    this.failure = reason;
    this.#handler.onLinkLost(this, written, unwritten);
    // One try at once, since the node may only have dropped an idle connection. Later ones follow the sweep.
    if (firstFailure) this.#reconnect();
  }

  #reconnect(): void {
    if (!this.node.retired) this.#link = this.#connect();
  }

  #connect(): Link {
    return new Link(this.node.destination(this.lane), this);
  }
}
