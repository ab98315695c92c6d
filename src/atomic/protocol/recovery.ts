// Finds the commits that no gate covers any more, keeps their keys closed, and finishes them.
import { notRun } from "../../backend/failures.ts";
import { ErrorReply, orThrow } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import { Claims, EVERY_SLOT, lockOn } from "./claims.ts";
import { Commit } from "./commit.ts";
import type { Entry } from "./gate-table.ts";
import type { Finisher, Finishing, Gates } from "./gates.ts";
import type { Hold } from "./hold.ts";
import type { Host, Primary } from "./host.ts";
import { Journal } from "./journal.ts";
import type { Membership } from "./membership.ts";
import { NO_HOME } from "./messages.ts";
import { commitsKey, type Decision, type Fields, type Work } from "./records.ts";
import { all, Interrupted, send } from "./sending.ts";
import { applyInline, applyPart, commandsIn } from "./units.ts";

const FIRST_RETRY_MS = 10;
const LAST_RETRY_MS = 250;
/** In `backend_timeout`s, so that by default it covers a failover. */
const SCRIPTS_PATIENCE = 4;

interface Records {
  decision: Decision | undefined;
  rest: unknown[];
  byHome: Map<number, Partial<Pick<Fields, "intent" | "work">>>;
}

/** The slots whose primaries the commit's owner could still write to. */
function slotsIn(host: Host, decider: number, { byHome }: Records): number[] {
  const slots = new Set([decider, ...byHome.keys()]);
  for (const { intent, work } of byHome.values()) {
    const claims = new Claims(intent?.claims);
    for (const slot of claims.slots().concat(work?.inline ?? [])) if (slot >= 0) slots.add(slot);
    if (claims.has(EVERY_SLOT))
      for (const node of host.primaries()) for (const slot of host.homesOf(node).slice(0, 1)) slots.add(slot);
    for (const [slot] of work?.parts ?? []) slots.add(slot);
  }
  return [...slots];
}

export class Recovery implements Finisher {
  readonly #gates: Gates;
  readonly #resume: (commit: Commit) => Promise<void>;
  /** The fields that are being seen to, each with its home. */
  readonly #found = new Set<string>();
  /** By id: this worker's own commits whose clients wait. After a failover, its search may get to finish them first. */
  readonly #awaited = new Map<string, Finishing>();

  /** `resume` runs the steps of `commit.rest` from `commit.next` on. */
  constructor(gates: Gates, resume: (commit: Commit) => Promise<void>) {
    this.#gates = gates;
    this.#resume = resume;
  }

  /** A live member's commit counts too: it may be finishing another's, under no gate that names the keys. */
  async search(membership: Membership, homes: number[]): Promise<void> {
    const { host } = this.#gates;
    while (!membership.ended) {
      const searched = [...new Set([...host.homesOf(membership.node), ...homes])];
      try {
        return void (await all(searched.map((home) => this.#searchHome(home))));
      } catch (thrown) {
        if (!(thrown instanceof ErrorReply)) throw thrown;
        if (!(thrown instanceof Interrupted) && membership.bar(thrown.reply)) return;
        await host.sleep(2 * FIRST_RETRY_MS);
      }
    }
  }

  /** Resolves once the job's homes have no record of the commit. It tries for as long as that takes. */
  finish(job: Finishing): Promise<void> {
    if (job.onReply === undefined) return this.#insist(job);
    this.#awaited.set(job.id, job);
    return this.#insist(job).finally(() => this.#awaited.delete(job.id));
  }

  async #insist(job: Finishing): Promise<void> {
    const { host } = this.#gates;
    const journal = new Journal(host, job.id);
    for (let pause = FIRST_RETRY_MS; ; pause = Math.min(2 * pause, LAST_RETRY_MS)) {
      try {
        // Its own calls may still be on their way on a lost link. Only the gate below waits for those.
        if (!job.own && (await this.#isGone(journal, job))) return;
        const reaching = slotsIn(host, job.decider, await this.#read(journal, job));
        return await this.#gates.holding(lockOn(job.id), { reaching }, (hold) => this.#finishUnder(hold, journal, job));
      } catch (thrown) {
        if (!(thrown instanceof ErrorReply)) throw thrown;
        if (pause === LAST_RETRY_MS) host.note("stuck", thrown.message);
        await this.#abandonIfStuck(journal, job);
        await host.sleep(pause);
      }
    }
  }

  /** A script may claim every key, so it ends as after an error in it rather than keep all shards waiting for one. */
  async #abandonIfStuck(journal: Journal, job: Finishing): Promise<void> {
    const { host } = this.#gates;
    const now = host.now();
    const downFor = (node: Primary | null): number => now - ((node && host.outageOf(node)?.since) ?? now);
    if (!host.allPrimaries().some((node) => downFor(node) > SCRIPTS_PATIENCE * host.timeoutMs)) return;
    const reachable = job.homes.filter((home) => downFor(host.primaryOf(home)) === 0);
    const outcomes = await Promise.all(reachable.map((home) => journal.abandon(home).catch(() => false)));
    if (outcomes.includes(true)) job.onAbandoned?.();
  }

  async #searchHome(home: number): Promise<void> {
    const commands = [["HGETALL", commitsKey(home)]];
    const items = orThrow(await send(this.#gates.host, home, { commands, read: true })).elements();
    for (let at = 0; at < items.length; at += 2) {
      const [id, kind] = items[at].text.split(":");
      const name = `${home} ${items[at].text}`;
      if ((kind !== "intent" && kind !== "decision") || this.#found.has(name)) continue;
      this.#found.add(name);
      const finished =
        kind === "intent"
          ? this.#closeUntilFinished(id, home, JSON.parse(items[at + 1].text))
          : this.finish({ id, decider: home, homes: [] });
      void finished.then(() => this.#found.delete(name));
    }
  }

  async #closeUntilFinished(id: string, home: number, { decider, claims }: Fields["intent"]): Promise<void> {
    const orphan: Entry = {
      kind: "foreign",
      time: 0,
      worker: id,
      claims: new Claims(claims),
      closed: true,
      foundClosed: true,
      running: true,
      onChange() {},
    };
    this.#gates.add(orphan);
    await this.finish({ id, decider, homes: [home] });
    this.#gates.remove(orphan);
  }

  async #isGone(journal: Journal, { decider, homes }: Finishing): Promise<boolean> {
    const reads: Promise<object>[] = homes.map((home) => journal.read(home, "intent"));
    const found = await all(homes.length === 0 ? [journal.read(decider, "decision")] : reads);
    return found.every((fields) => Object.keys(fields).length === 0);
  }

  async #read(journal: Journal, job: Finishing): Promise<Records> {
    const { decision, rest = [] } = await journal.read(job.decider, "decision", "rest");
    const homes = [...new Set([...job.homes, ...(decision?.homes ?? []), ...journal.homes])];
    for (const home of homes) journal.homes.add(home);
    const found = await all(homes.map((home) => journal.read(home, "intent", "work")));
    return { decision, rest, byHome: new Map(homes.map((home, at) => [home, found[at]])) };
  }

  /** Each other member has confirmed that it is not at work on the commit, or can no longer write. */
  async #finishUnder(hold: Hold, journal: Journal, job: Finishing): Promise<void> {
    const { host } = this.#gates;
    hold.committing = true;
    try {
      // A further round would write its work there, over any that an earlier try has left.
      for (const node of hold.nodes) if (hold.homeOn(node) !== NO_HOME) journal.homes.add(hold.homeOn(node));
      const records = await this.#read(journal, job);
      const { decision, rest, byHome } = records;
      for (const slot of slotsIn(host, job.decider, records)) hold.sectionOn(host.primaryOf(slot), slot);
      hold.check();
      const works = [...byHome.values()].flatMap(({ work }) => work ?? []);
      await all(
        works.map((work) => (work.round === decision?.round ? this.#apply(hold, job, work) : journal.clearKeys(work))),
      );
      const homes = [...byHome.keys()];
      await all(homes.map((home) => journal.fetchLogs(home)));
      const isAbandoned = decision?.progress !== undefined && decision.homes.some((home) => !byHome.get(home)?.intent);
      if (decision?.next != null && !isAbandoned) {
        const commit = new Commit(hold, { journal, decider: job.decider, decision, rest });
        commit.next = decision.next;
        await this.#resume(commit).finally(() => commit.settled());
      }
      if (decision !== undefined) await journal.clearDecision(job.decider);
      await all(homes.map((home) => journal.clearIntent(home)));
      if (works.length > 0) host.note("recovery", decision === undefined ? "dropped" : "finished");
    } catch (thrown) {
      // The next gate may have to reach other primaries.
      throw thrown instanceof Interrupted ? new ErrorReply(notRun(thrown.message)) : thrown;
    } finally {
      hold.release();
    }
  }

  async #apply(hold: Hold, given: Finishing, { round, parts, inline, commands }: Work): Promise<void> {
    const job = this.#awaited.get(given.id) ?? given;
    const { protocol = 2 } = job;
    const deliverIn = (slot: number) => (reply: Reply, at: number) => {
      if (job.round === round) job.onReply?.(slot, reply, at);
    };
    const applyStored = async ([slot, key]: Work["parts"][number]): Promise<void> => {
      const part = orThrow(await hold.send(slot, { commands: [["GET", key]], read: true }));
      if (part.isNull) return;
      (await applyPart(hold, slot, key, commandsIn(part.payload), { protocol, size: part.size })).forEach(
        deliverIn(slot),
      );
    };
    const bySlot = Map.groupBy(commands === undefined ? [] : commandsIn(commands), (_, at) => inline[at]);
    const repeats = Array.from(bySlot, ([slot, some]) => applyInline(hold, slot, some, protocol, deliverIn(slot)));
    await all([...parts.map(applyStored), ...repeats]);
  }
}
