// Writes to several slots, whole or not at all, under a gate that is closed on all their keys.
//
// 1. Prepare: each node stores what it is to run. A node that is full, down or read-only ends it here, with nothing run.
// 2. Decide: one field on one node. From then on any member can finish the round, and one will.
// 3. Apply: each slot's commands run, and the gate opens node by node.
//
// A transaction whose commands need each other's results takes a round for each, and stores the steps that remain.
// A script needs one round. Its calls then write by themselves, each together with its entry in the script's log.
import { isOutcomeUnknown, notRun, outcomeUnknown } from "../../backend/failures.ts";
import { ErrorReply } from "../../resp/replies.ts";
import type { Protocol } from "../../resp/reply.ts";
import { applyBlinds, Blinds, LONGEST_BLIND } from "./blinds.ts";
import { type Claims, lockOn } from "./claims.ts";
import type { Entry } from "./gate-table.ts";
import type { Finishing, GateOptions, Gates } from "./gates.ts";
import type { Hold } from "./hold.ts";
import type { Call, Primary } from "./host.ts";
import { Journal, type LogPlace } from "./journal.ts";
import { NO_HOME } from "./messages.ts";
import { type Decision, partKey, type Work } from "./records.ts";
import { all, Interrupted, nextTurn, paced, primaryOf, send } from "./sending.ts";
import { requireFit, type Scratch, type Share, shareOut, sizeOf, storeShare, type Writes } from "./shares.ts";
import { applyAlone, applyPart, requireRights, type Step, Unit, write } from "./units.ts";

const RETRY_MS = 10;
/** A failed commit's answer waits this long for its records to go. */
const CLEARING_MS = 100;
/** For more, closing the gate has taken long enough for one turn. */
const MANY_STEPS = 16_384;
/** Of the number from which a finisher counts its rounds. Lua's cjson reads it too. */
const ROUND_BITS = 48;

export interface Round {
  /** Each gets its reply. With none, the round only notes that the transaction has come this far. */
  steps: Step[];
  /** In the place of steps, for more than one slot. */
  blinds?: Blinds;
  protocol: Protocol;
  scratch?: Scratch[];
  /** Asked once nothing else stands in the round's way. If it refuses, nothing is written, and another round may follow. */
  approve?(): Promise<boolean>;
  /** Some steps have their replies. */
  onProgress?(): void;
}

type Sorted = Round & Writes;

/** What a decision stores of a script: the end of its log that no node has yet, and all else that a replay needs. */
export interface Checkpoint {
  progress: unknown;
  offset: number;
  entries: string;
  onStored(): void;
}

/** A script. Whoever finishes the commit runs it again from its log. */
export interface Replayable {
  checkpoint(): Checkpoint;
}

/** A commit that another member began. */
export interface Adopted {
  journal: Journal;
  decider: number;
  decision: Decision;
  rest: unknown[];
}

function isShortBlind({ kind, database, command }: Step): boolean {
  return kind === "blind" && database === 0 && command.length <= LONGEST_BLIND;
}

export class Commit {
  /** The gate is still needed after the next round. */
  continues = false;
  /** A node at `maxmemory` would refuse one of its commands, so such a node ends it if it has not written yet. */
  needsMemory = false;
  /** The transaction's writing steps, for whoever must finish it, and the first of them after the next round. */
  rest: unknown[] = [];
  next = 0;
  /** Something of it has run, or may have. */
  wrote = false;
  /** What ended an `attempt`, for a caller who sees only a reply. */
  failure: ErrorReply | null = null;
  readonly hold: Hold;
  readonly #gates: Gates;
  readonly #journal: Journal;
  readonly #adopted: boolean;
  #decider = NO_HOME;
  #round = 0;
  /** The latest that may have been stored, and whether its round has been applied. */
  #decision: Decision | null = null;
  #applied = true;
  /** Those that may have an intent. */
  readonly #homes = new Set<number>();
  /** The work of a round that was not decided. */
  #unused: Work[] = [];
  /** While it is in the table, this worker confirms nobody's request to finish the commit. */
  #lock: Entry | null = null;
  /** Calls that may be on their way although nobody waits for them. */
  readonly #pending: Promise<unknown>[] = [];
  /** Counts the calls of `write` that may have written. */
  #writes = 0;
  /** The script that is the step before `next`, once it is about to write. */
  #script: Replayable | null = null;
  #closed = false;
  #handedOver = false;

  constructor(hold: Hold, adopted?: Adopted) {
    this.hold = hold;
    this.#gates = hold.gates;
    this.#journal = adopted?.journal ?? new Journal(hold.gates.host, hold.gates.newId());
    this.#adopted = adopted !== undefined;
    if (adopted === undefined) return;
    this.wrote = this.continues = true;
    this.rest = adopted.rest;
    this.#decider = adopted.decider;
    this.#decision = adopted.decision;
    // Earlier tries may have left work in homes that nothing names, which must not pass for that of a later round.
    this.#round = Number(BigInt.asUintN(ROUND_BITS, Bun.hash.xxHash3(hold.gates.newId())));
    this.#homes = new Set(adopted.decision.homes);
  }

  get homes(): number[] {
    return [...this.#homes];
  }

  /** Of the script that a lost member had begun. */
  get progress(): unknown {
    return this.#script === null ? this.#decision?.progress : undefined;
  }

  /** Whether the script's calls can write on every node of the gate. */
  get hasLogs(): boolean {
    return this.#decision?.progress !== undefined && this.#nodesWithoutIntent().length === 0;
  }

  replay(script: Replayable): void {
    this.#script = script;
    this.continues = true;
  }

  /** Null if a shard has lost a part of it. */
  readLog(): string | null {
    return this.#journal.logOf(this.next - 1);
  }

  logOn(node: Primary, slot: number, offset: number): LogPlace {
    return this.#journal.placeInLog(this.hold.sectionOn(node, slot).home, this.next - 1, offset);
  }

  /** Before the script's reply. Its last reads are in no log, so a replay could take another way and write more. */
  async endReplay(): Promise<void> {
    this.#script = null;
    if (this.#decision?.progress === undefined) return;
    if (this.next < this.rest.length) return this.attempt(() => this.write({ steps: [], protocol: 2 }));
    await this.attempt(() => this.#journal.clearDecision(this.#decider));
    this.#decision = null;
  }

  /** For a transaction of several rounds, which a denial in a later one could not undo. Throws NOPERM. */
  async requireRights(steps: () => Pick<Step, "slot" | "command">[]): Promise<void> {
    const { host } = this.#gates;
    if (!host.restricted) return;
    const byNode = [...Map.groupBy(steps(), ({ slot }) => primaryOf(host, slot)).values()];
    await all(
      byNode.map((some) =>
        requireRights(
          this.hold,
          some[0].slot,
          some.map(({ command }) => command),
        ),
      ),
    );
  }

  /** Runs one step of a transaction. Once the transaction has written it cannot start again, so the step does. */
  async attempt<Result>(step: () => Promise<Result>): Promise<Result> {
    const { host } = this.#gates;
    const deadline = host.now() + host.timeoutMs;
    for (; ; await host.sleep(RETRY_MS)) {
      try {
        const writes = this.#writes;
        const result = await step();
        if (this.#writes === writes) this.hold.check();
        return result;
      } catch (thrown) {
        const interrupted = thrown instanceof Interrupted;
        if (interrupted && this.wrote && !this.hold.lost && !this.hold.outgrown && host.now() < deadline) continue;
        if (interrupted || (thrown instanceof ErrorReply && !this.#applied)) this.failure = thrown;
        throw thrown;
      }
    }
  }

  /** Rejects with an ErrorReply, which says that nothing of the round ran or that it may have. */
  async write(round: Round): Promise<void> {
    const { hold } = this;
    const { steps, protocol, scratch = [] } = round;
    for (const step of steps) step.reply = null;
    // Repeated by whoever finishes the round, it would undo the script's later calls.
    for (const step of this.#script === null ? [] : steps) if (step.kind === "blind") step.kind = "write";
    if (steps.length > MANY_STEPS) await nextTurn(this.#gates.host);
    const groups: Step[][] = [];
    const reads: Promise<void>[] = [];
    for (const some of Map.groupBy(steps, (step) => step.slot).values()) {
      if (some.some(({ kind }) => kind !== "read")) groups.push(some);
      else for (const step of some) reads.push(this.#read(step, protocol));
    }
    const isOneOfSeveral = this.#decision !== null || this.#resumesAt !== null;
    const writes = groups.length > 0 || steps.length === 0;
    this.#writes += Number(writes);
    if (round.blinds !== undefined || groups.length > 1 || scratch.length > 0 || (writes && isOneOfSeveral)) {
      const { blind = [], others = [] } = Object.groupBy(groups, (some) =>
        some.every(isShortBlind) ? "blind" : "others",
      );
      const units = others.map((some) => new Unit(some[0].slot, some));
      return this.#commit({ ...round, units, blinds: round.blinds ?? Blinds.of(blind.flat()) }, all(reads));
    }
    await this.#patiently(all(reads), 0);
    if (round.approve !== undefined && !(await round.approve())) return;
    hold.check();
    if (groups.length > 0) await this.#writeAlone(new Unit(groups[0][0].slot, groups[0]), protocol);
    this.wrote ||= writes;
  }

  /** Resolves once none of its calls is on its way. */
  settled(): Promise<unknown> {
    return Promise.allSettled(this.#pending);
  }

  /** Called once, when the work has ended. Never rejects. */
  async close(failed: boolean): Promise<void> {
    const { hold } = this;
    const journal = this.#journal;
    this.#closed = true;
    if (this.#handedOver) return;
    await this.settled();
    const mayStillBeStored = this.#unused.length > 0 && hold.hasLostCalls;
    if (!this.#applied || mayStillBeStored || (failed && this.#decision?.next != null)) return this.#handOver();
    try {
      if (this.#decision !== null) await journal.clearDecision(this.#decider);
      hold.release();
      await this.#clearUnused();
      await all(this.homes.map((home) => journal.clearIntent(home)));
      this.#unlock();
    } catch {
      await this.#handOver();
    }
  }

  /** Where in the rest another member would go on after the next round. */
  get #resumesAt(): number | null {
    if (this.#script !== null) return this.next - 1;
    return this.next < this.rest.length ? this.next : null;
  }

  #nodesWithoutIntent(): Primary[] {
    const homes = this.#decision?.homes ?? [];
    return this.hold.nodes.filter((node) => ![NO_HOME, ...homes].includes(this.hold.homeOn(node)));
  }

  async #read(step: Step, protocol: Protocol): Promise<void> {
    const { slot, command, database } = step;
    const call: Call = { commands: [command], database, protocol, read: true };
    // Once it cannot start again, it follows a slot to any primary: a read needs no fencing.
    const reply = await (this.wrote ? send(this.#gates.host, slot, call) : this.hold.send(slot, call));
    // A standalone would have discarded the whole transaction.
    if (reply.isError && reply.text.startsWith("NOPERM ")) throw new ErrorReply(reply);
    // The step may belong to another try by now.
    if (!this.#closed) step.reply = reply;
  }

  async #writeAlone(unit: Unit, protocol: Protocol): Promise<void> {
    const { hold } = this;
    const { committing } = hold;
    const { membership } = hold.sectionOn(primaryOf(this.#gates.host, unit.slot), unit.slot);
    hold.committing = true;
    try {
      await applyAlone(hold, unit, protocol);
    } catch (thrown) {
      if (thrown instanceof ErrorReply && !isOutcomeUnknown(thrown.reply)) {
        hold.committing = committing;
      } else {
        // It rests on what was read, so it must not run after the gate has opened.
        this.wrote = true;
        this.#pending.push(Promise.resolve(this.#gates.fenced(membership)));
      }
      throw thrown;
    }
  }

  async #commit(round: Sorted, reads: Promise<unknown>): Promise<void> {
    const { units, blinds } = round;
    const size = sizeOf(units) + sizeOf(round.scratch ?? []) + blinds.sink.size;
    const prepared = this.#prepare(round);
    await this.#patiently(all([prepared, reads]), size);
    const shares = await prepared;
    if (round.approve !== undefined && !(await round.approve())) return;
    this.hold.check();
    const doubted = new Set<number>();
    if ((await this.#decide()) && (await this.#apply(round, shares, doubted))) return;
    if (this.#adopted) throw new ErrorReply(outcomeUnknown("a shard did not take its part of the transaction"));
    const unitOf = new Map(units.map((unit) => [unit.slot, unit]));
    const blindsOf = Map.groupBy(blinds.slots.keys(), (at) => blinds.slots[at]);
    const finished = this.#handOver(round.protocol, (slot, reply, at) => {
      const blind = blindsOf.get(slot)?.[at];
      const mayBeRepeat = doubted.has(slot) || this.hold.lost;
      if (blind === undefined) unitOf.get(slot)?.deliver(reply, at);
      else if (!mayBeRepeat || reply.type === "+") blinds.deliver(blind, reply);
    });
    await this.#gates.within(this.#gates.host.timeoutMs, finished);
    if (!this.continues && round.steps.every(({ reply }) => reply !== null) && !blinds.replies.includes(null)) return;
    throw new ErrorReply(outcomeUnknown("a shard was lost in the middle of a commit, which ends whole or not at all"));
  }

  /** For calls of which nothing counts yet, so that they need not be waited for as long as a write is. */
  async #patiently(calls: Promise<unknown>, size: number): Promise<void> {
    const patienceMs = this.hold.patienceMs + this.#gates.host.allowanceMs(size);
    try {
      if (await this.#gates.within(patienceMs, calls)) return;
    } catch (thrown) {
      const unknown = thrown instanceof ErrorReply && isOutcomeUnknown(thrown.reply);
      throw unknown ? new Interrupted(notRun(`lost the link to ${this.hold.troubled}`)) : thrown;
    }
    this.#pending.push(calls);
    throw new Interrupted(notRun(`${this.hold.troubled} has not answered for ${patienceMs} ms`));
  }

  async #prepare(round: Sorted): Promise<Share[]> {
    const { hold } = this;
    if (this.#unused.length > 0) {
      await this.settled();
      if (hold.hasLostCalls) await hold.fenced();
      await this.#clearUnused();
    }
    // The later steps need every key that the gate is closed on.
    const needsAll = (this.#decision === null && this.#resumesAt !== null) || this.#script !== null;
    const shares = shareOut(hold, this.#journal.id, ++this.#round, round, needsAll ? this.#nodesWithoutIntent() : []);
    // An intent of an earlier try names it, and whoever finds that one must find the decision.
    if (this.#decider === NO_HOME) this.#decider = shares[0].home;
    this.#unused = shares.map(({ work }) => work);
    if (!this.#adopted) this.#lock ??= this.#gates.lock(lockOn(this.#journal.id));
    await all(shares.map((share) => this.#store(share, round.blinds)));
    return shares;
  }

  #store(share: Share, blinds: Blinds): Promise<void> {
    const { node, home } = share;
    const claims = this.#adopted ? [] : this.hold.sectionOn(node, home).claims.list;
    const script = this.#script !== null && this.rest.length === 1 ? (true as const) : undefined;
    const intent = this.#decision?.homes.includes(home) ? undefined : { decider: this.#decider, claims, script };
    const evenIfFull = !this.needsMemory || this.wrote;
    this.#homes.add(home);
    return storeShare(this.hold, this.#journal, share, blinds, { intent, evenIfFull, mayEnd: !this.wrote });
  }

  /** False when it is not known whether the node stored the decision. Throws when it did not. */
  async #decide(): Promise<boolean> {
    const { hold } = this;
    const before = { decision: this.#decision, wrote: this.wrote, committing: hold.committing };
    const checkpoint = this.#script?.checkpoint();
    const decision = { round: this.#round, homes: this.homes, next: this.#resumesAt, progress: checkpoint?.progress };
    const rest = before.decision === null && decision.next !== null ? this.rest : undefined;
    const entry = this.#journal.entry(this.#decider, { decision, rest });
    if (checkpoint?.entries)
      entry.push(this.#journal.placeInLog(this.#decider, this.next - 1, checkpoint.offset).field, checkpoint.entries);
    requireFit(this.#gates.host, entry);
    this.#decision = decision;
    this.wrote = hold.committing = true;
    this.#applied = false;
    try {
      await write(hold, this.#decider, entry, true);
      this.#unused = [];
      checkpoint?.onStored();
      this.#gates.host.note("commit");
      return true;
    } catch (thrown) {
      if (!(thrown instanceof ErrorReply) || isOutcomeUnknown(thrown.reply)) return false;
      this.#decision = before.decision;
      this.wrote = before.wrote;
      hold.committing = before.committing;
      this.#applied = true;
      throw thrown;
    }
  }

  /** Whether all ran. It adds to `doubted` the slots whose blind commands may have. */
  async #apply({ protocol, onProgress, blinds }: Sorted, shares: Share[], doubted: Set<number>): Promise<boolean> {
    const { hold } = this;
    const applyUnit = async ({ slot, commands, size, deliver }: Unit): Promise<void> => {
      const part = partKey(slot, this.#journal.id, this.#round);
      (await applyPart(hold, slot, part, commands, { protocol, size })).forEach(deliver);
    };
    // A slot that is migrating may be applied on the node that takes it in, so that one's gate stays closed too.
    const opensEarly = !this.continues && !hold.sharesSlots;
    if (opensEarly) for (const node of hold.nodes) if (!shares.some((share) => share.node === node)) hold.release(node);
    const outcomes = await Promise.allSettled(
      shares.map(async (share) => {
        await all([
          applyBlinds(hold, share.node, blinds, share.blinds, protocol, (slot) => doubted.add(slot)),
          ...paced(this.#gates.host, share.units, applyUnit),
        ]);
        if (opensEarly) this.#pending.push(this.#open(share).catch(() => {}));
        onProgress?.();
      }),
    );
    this.#applied = outcomes.every(({ status }) => status === "fulfilled");
    return this.#applied;
  }

  /** An inline command could be repeated for as long as its intent is there. */
  async #open({ node, home, work }: Share): Promise<void> {
    if (work.inline.length === 0) this.hold.release(node);
    await this.#journal.clearIntent(home);
    this.#homes.delete(home);
    this.hold.release(node);
  }

  async #clearUnused(): Promise<void> {
    await all(this.#unused.map((work) => this.#journal.clearKeys(work)));
    this.#unused = [];
  }

  #unlock(): void {
    if (this.#lock !== null) this.#gates.remove(this.#lock);
  }

  /** From here on it is finished as a dead member's commit is. Its keys stay closed until then. */
  async #handOver(protocol?: Protocol, onReply?: Finishing["onReply"]): Promise<void> {
    this.#handedOver = true;
    await this.settled();
    this.#unlock();
    const { id } = this.#journal;
    const round = this.#round;
    await this.#gates.recovery.finish({
      id,
      decider: this.#decider,
      homes: this.homes,
      own: true,
      round,
      protocol,
      onReply,
      onAbandoned: () => this.hold.release(),
    });
    this.hold.release();
  }
}

/** Runs `work` under a gate, and again under a new one while it is interrupted before it has written. */
export function transact<Result>(
  gates: Gates,
  claims: Claims,
  options: GateOptions,
  work: (commit: Commit) => Promise<Result>,
): Promise<Result> {
  return gates.holding(claims, options, async (hold) => {
    const commit = new Commit(hold);
    try {
      const result = await work(commit);
      if (commit.wrote) void commit.close(false);
      else hold.check();
      // A script goes on after a round that could not be prepared.
      if (!commit.wrote && commit.homes.length > 0) await gates.within(CLEARING_MS, commit.close(false));
      return result;
    } catch (thrown) {
      await gates.within(CLEARING_MS, commit.close(true));
      if (!commit.wrote) hold.check();
      if (!commit.wrote || !(thrown instanceof ErrorReply) || isOutcomeUnknown(thrown.reply)) throw thrown;
      throw new ErrorReply(
        outcomeUnknown(
          `the transaction was held up (${thrown.message.replace(/^ERR |;.*$/g, "")}), and ends whole later`,
        ),
      );
    }
  });
}
