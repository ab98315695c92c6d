// A gate of this worker's, from its request until it is open again on every primary.
import { Failure, isOutcomeUnknown, notRun } from "../../backend/failures.ts";
import { ErrorReply } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import type { Claims } from "./claims.ts";
import type { Entry } from "./gate-table.ts";
import type { Gates, Waiting } from "./gates.ts";
import type { Primary } from "./host.ts";
import type { Membership, OwnGate } from "./membership.ts";
import { type GateRequest, NO_HOME } from "./messages.ts";
import { Interrupted, primaryOf, type Sendable, send } from "./sending.ts";

/** The part of a gate that concerns one primary. */
class Section implements Entry, OwnGate {
  readonly kind = "own";
  readonly worker: string;
  readonly awaited = new Set<string>();
  closed = false;
  running = false;
  published = false;

  constructor(
    readonly hold: Hold,
    readonly membership: Membership,
    readonly claims: Claims,
    readonly time: number,
    readonly home: number,
  ) {
    this.worker = hold.gates.host.worker;
  }

  get request(): GateRequest {
    return { time: this.time, claims: this.claims.list, home: this.home, stepwise: this.hold.stepwise };
  }

  onChange(): void {
    this.hold.advance();
  }

  giveWay(): void {
    if (this.running && !this.hold.committing) this.onMembershipEnded();
  }

  onConfirmed(): void {
    this.hold.advance();
  }

  onMembershipEnded(): void {
    this.hold.onMembershipEnded(this.membership.node);
  }
}

export class Hold implements Waiting {
  /** Resolves when the gate is closed everywhere. Rejects with an ErrorReply, and the gate is then open. */
  readonly closed: Promise<void>;
  progressAt: number;
  /** A commit may have been decided, so only its end opens the gate. */
  committing = false;
  /** A slot has moved to a primary on which it is not closed, so only another gate can write there. */
  outgrown = false;
  /** A write has got no answer. The node may still run it until its link has been fenced. */
  hasLostCalls = false;
  readonly #sections = new Map<Primary, Section>();
  readonly #unanswered = new Map<Primary, number>();
  readonly #outcome = Promise.withResolvers<void>();
  #state: "waiting" | "draining" | "drained" | "running" = "waiting";
  #lost: Primary | null = null;

  constructor(
    readonly gates: Gates,
    claimsByMembership: Map<Membership, Claims>,
    readonly stepwise: boolean,
    readonly patienceMs: number,
    /** It is closed on both primaries of a slot that is migrating. */
    readonly sharesSlots: boolean,
  ) {
    const time = ++gates.clock;
    this.closed = this.#outcome.promise;
    this.progressAt = gates.host.now();
    for (const [membership, claims] of claimsByMembership) {
      const section = new Section(this, membership, claims, time, gates.host.homesOf(membership.node)[0] ?? NO_HOME);
      this.#sections.set(membership.node, section);
      gates.add(section);
      membership.request(section);
    }
    gates.waiting.add(this);
    this.advance();
  }

  get lost(): boolean {
    return this.#lost !== null;
  }

  /** For an error: a node that owes an answer. */
  get troubled(): string {
    return this.#unanswered.entries().find(([, count]) => count > 0)?.[0].label ?? "a shard";
  }

  get nodes(): Primary[] {
    return [...this.#sections.keys()];
  }

  /** The primary whose part of the gate covers the slot. If the slot has moved since, that is the former one. */
  keeperOf(slot: number): Primary {
    const owner = primaryOf(this.gates.host, slot);
    if (this.#sections.get(owner)?.claims.covers(slot)) return owner;
    return this.#sections.entries().find(([, { claims }]) => claims.covers(slot))?.[0] ?? owner;
  }

  /** Where the gate's records go on one of its nodes. */
  homeOn(node: Primary): number {
    return this.#sections.get(node)?.home ?? NO_HOME;
  }

  /** Throws if the gate does not cover the node. */
  sectionOn(node: Primary | null, slot: number): Section {
    const section = node === null ? undefined : this.#sections.get(node);
    if (section !== undefined && !section.membership.ended) return section;
    if (node === null) throw new Interrupted(notRun(`no shard serves slot ${slot}`));
    this.outgrown ||= section === undefined;
    throw new Interrupted(
      notRun(section ? `lost the link to ${node.label}` : `slot ${slot} is still moving between shards`),
    );
  }

  /** Throws if another member may have used its keys. Call it after reads, before anything rests on them. */
  check(): void {
    if (this.#lost !== null) throw new Interrupted(notRun(`lost the link to ${this.#lost.label}`));
  }

  /** To the slot's primary, on a link that is killed before anyone may pass the gate. */
  async send(slot: number, call: Sendable): Promise<Reply> {
    let target: Primary | undefined;
    const vet = (node: Primary): void => {
      this.sectionOn(node, slot);
      if (target !== undefined) this.#onAnswered(target);
      target = node;
      this.#unanswered.set(node, (this.#unanswered.get(node) ?? 0) + 1);
    };
    const reply = await send(this.gates.host, slot, call, vet);
    if (!(reply instanceof Failure)) this.#onAnswered(target as Primary);
    else this.hasLostCalls ||= isOutcomeUnknown(reply);
    return reply;
  }

  /** Resolves once no write that got no answer can still run. Throws if that can no longer be known. */
  async fenced(): Promise<void> {
    await Promise.all(this.#sections.values().map(({ membership }) => this.gates.fenced(membership)));
    this.check();
  }

  #onAnswered(node: Primary): void {
    this.#unanswered.set(node, (this.#unanswered.get(node) as number) - 1);
  }

  /** Opens the gate on one primary, or on all. */
  release(only?: Primary): void {
    for (const [node, section] of this.#sections) {
      if (only !== undefined && node !== only) continue;
      this.#sections.delete(node);
      section.membership.release(section);
      this.gates.remove(section);
    }
  }

  advance(): void {
    if (this.#state === "running") return;
    const sections = [...this.#sections.values()];
    this.progressAt = this.gates.host.now();
    if (!sections.every((section) => this.gates.table.isClear(section))) return;
    if (this.#state === "waiting") this.#drain(sections);
    if (this.#state !== "drained" || sections.some(({ awaited }) => awaited.size > 0)) return;
    this.#state = "running";
    for (const section of sections) section.running = true;
    this.gates.waiting.delete(this);
    this.#outcome.resolve();
  }

  onMembershipEnded(node: Primary): void {
    this.#lost ??= node;
    if (this.#state !== "running") this.#fail(new Interrupted(notRun(`lost the link to ${node.label}`)));
    else if (!this.committing) this.release();
  }

  onTimeout(): void {
    const sections = [...this.#sections.values()];
    const slow = sections.find(({ awaited }) => awaited.size > 0) ?? sections[0];
    const cause = `its keys on ${slow.membership.node.label} were not free within ${this.patienceMs} ms`;
    this.#fail(new ErrorReply(notRun(cause)));
  }

  #drain(sections: Section[]): void {
    for (const section of sections) section.closed = true;
    const drains = sections.flatMap(
      ({ membership, claims }) => this.gates.drain(membership, claims, this.stepwise) ?? [],
    );
    this.#state = drains.length === 0 ? "drained" : "draining";
    if (drains.length === 0) return;
    void Promise.all(drains).then(() => {
      if (this.#state !== "draining") return;
      this.#state = "drained";
      this.advance();
    });
  }

  #fail(failure: ErrorReply): void {
    this.#state = "running";
    this.gates.waiting.delete(this);
    this.release();
    this.#outcome.reject(failure);
  }
}
