// Commands and transactions whose parts are all known at the start. Those of one turn share a gate and a commit.
import { isOutcomeUnknown, notRun } from "../backend/failures.ts";
import type { Protocol, Reply } from "../resp/reply.ts";
import { replyFor } from "../session/execute.ts";
import { type ProxyContext, perWorker } from "../session/proxy-context.ts";
import type { Session } from "../session/session.ts";
import type { Blinds } from "./protocol/blinds.ts";
import { Claims } from "./protocol/claims.ts";
import { type Commit, type Round, transact } from "./protocol/commit.ts";
import type { Gates } from "./protocol/gates.ts";
import { Interrupted } from "./protocol/sending.ts";
import type { Step } from "./protocol/units.ts";

/** A batch that is held up for this long falls apart, so that one bad key or shard delays only those who need it. */
const PATIENCE_MS = 250;
/** While this many are at work the next goes on filling, for at most `FILLING_MS`. */
const MOST_AT_WORK = 2;
const FILLING_MS = 5;
const MOST_BYTES = 256 * 1024;

export interface Job {
  session: Session;
  bytes: number;
  claim(claims: Claims): void;
  fail(reply: Reply): void;
}

export interface WriteJob extends Job {
  steps: Step[];
  needsMemory: boolean;
  /** Where it has its commands without steps: those `from` one `to` another, beside the neighbours'. */
  blinds?: Blinds;
  from?: number;
  to?: number;
  /** Without it, the steps are asked. */
  answered?: boolean;
  /** Its steps have their replies. */
  succeed(): void;
}

export interface ReadJob extends Job {
  /** Reads, and answers if `isValid` still holds by then. Resolves with whether it has. */
  read(isValid: () => boolean): Promise<boolean>;
}

/** Runs the jobs, and calls `end` for each that it has answered. Rejects with the cause if any is left. */
type Run<Kind> = (
  jobs: Set<Kind>,
  claims: Claims,
  patienceMs: number | undefined,
  end: (job: Kind) => void,
) => Promise<void>;

export class Batches<Kind extends Job> {
  #open: Kind[] | null = null;
  #openBytes = 0;
  #atWork = 0;
  readonly #gates: Gates;
  readonly #run: Run<Kind>;

  constructor(gates: Gates, run: Run<Kind>) {
    this.#gates = gates;
    this.#run = run;
  }

  /** A batch that starts again would be overtaken by a later one, so one client's jobs in flight are all in one. */
  admits({ order }: Session): boolean {
    return order.gated === null || order.gated.batch === this.#open;
  }

  /** The job that the next will follow. */
  get latest(): Kind | undefined {
    return this.#open?.at(-1);
  }

  add(job: Kind): void {
    const batch = this.#open ?? this.#begin();
    const { order } = job.session;
    order.gated ??= { batch, count: 0, ended: Promise.withResolvers() };
    order.gated.count++;
    batch.push(job);
    this.#openBytes += job.bytes;
    if (this.#openBytes >= MOST_BYTES) this.#start(batch);
  }

  /** The next job begins another batch. */
  startNow(): void {
    this.#start(this.#open);
  }

  #begin(): Kind[] {
    const { host } = this.#gates;
    const batch: Kind[] = [];
    this.#open = batch;
    this.#openBytes = 0;
    host.atEndOfTurn(() => {
      if (this.#atWork < MOST_AT_WORK) this.#start(batch);
      else void host.sleep(FILLING_MS).then(() => this.#start(batch));
    });
    return batch;
  }

  #start(batch: Kind[] | null): void {
    if (batch === null || batch !== this.#open) return;
    this.#open = null;
    this.#atWork++;
    void this.#serve(batch).then(() => {
      const next = this.#open;
      if (--this.#atWork < MOST_AT_WORK && next !== null) this.#gates.host.atEndOfTurn(() => this.#start(next));
    });
  }

  async #serve(batch: Kind[]): Promise<void> {
    const left = new Set(batch);
    const end = (job: Kind): void => {
      const { order } = job.session;
      if (!left.delete(job) || order.gated === null || --order.gated.count > 0) return;
      order.gated.ended.resolve();
      order.gated = null;
    };
    const claims = new Claims();
    for (const job of batch) job.claim(claims);
    const failure = await this.#run(left, claims, batch.length > 1 ? PATIENCE_MS : undefined, end).catch(replyFor);
    if (failure === undefined) return;
    if (batch.length > 1 && !isOutcomeUnknown(failure)) {
      for (const jobs of Map.groupBy(left, (job) => job.session).values()) void this.#serveEach(jobs);
      return;
    }
    for (const job of [...left]) {
      end(job);
      job.fail(failure);
    }
  }

  async #serveEach(jobs: Kind[]): Promise<void> {
    for (const job of jobs) await this.#serve([job]);
  }
}

/** The jobs' commands, if they are all that one `Blinds` holds. */
function blindsOf(jobs: Set<WriteJob>): Blinds | undefined {
  const [{ blinds }] = jobs;
  let count = 0;
  for (const job of jobs) {
    if (job.blinds !== blinds || blinds === undefined) return undefined;
    count += (job.to as number) - (job.from as number);
  }
  return count === blinds?.slots.length ? blinds : undefined;
}

/** Ends the jobs that are not to be written. It runs under the gate, and may be able to tell only once for each. */
export type Vet<Kind> = (jobs: Set<Kind>, end: (job: Kind) => void, patienceMs: number | undefined) => Promise<unknown>;

export function writing<Kind extends WriteJob>(gates: Gates, protocol: Protocol, vet?: Vet<Kind>): Run<Kind> {
  return (jobs, claims, patienceMs, end) => {
    const onProgress = (): void => {
      for (const job of jobs) {
        if (!(job.answered ?? job.steps.every(({ reply }) => reply !== null))) continue;
        end(job);
        job.succeed();
      }
    };
    const write = (commit: Commit, approve?: Round["approve"]): Promise<void> => {
      commit.needsMemory = jobs.values().some((job) => job.needsMemory);
      const steps: Step[] = [];
      const blinds = blindsOf(jobs);
      if (blinds === undefined) for (const job of jobs) for (const step of job.steps) steps.push(step);
      return commit.write({ steps, blinds, protocol, approve, onProgress });
    };
    const writes = transact(gates, claims, { patienceMs }, async (commit) => {
      if (vet === undefined) return write(commit);
      const { size } = jobs;
      let keptAll = false;
      const approve = async (): Promise<boolean> => {
        await vet(jobs, end, patienceMs);
        keptAll = jobs.size === size;
        return keptAll;
      };
      // Several are prepared first: if one job's shard refuses, the others can still be vetted when they run alone.
      await (size > 1 ? write(commit, approve) : approve());
      if (jobs.size > 0 && (size === 1 || !keptAll)) await write(commit);
    });
    return writes.then(onProgress);
  };
}

function reading(gates: Gates): Run<ReadJob> {
  return (jobs, claims, patienceMs, end) =>
    gates.holding(claims, { patienceMs }, async (hold) => {
      let open = false;
      const isValid = (): boolean => !open && !hold.lost;
      const reads = Promise.all([...jobs].map((job) => job.read(isValid).then((answered) => answered && end(job))));
      if (patienceMs !== undefined && !(await gates.within(patienceMs, reads))) {
        open = true;
        hold.release();
      }
      await reads;
      if (jobs.size > 0) throw new Interrupted(notRun("the gate on its keys was lost while they were read"));
    });
}

export const batchesOf = perWorker(({ gates }: ProxyContext) => ({
  reads: new Batches(gates, reading(gates)),
  writes: { 2: new Batches(gates, writing(gates, 2)), 3: new Batches(gates, writing(gates, 3)) },
}));
