// EXEC: what must be ready before the transaction runs, and whether it must wait behind the barrier.

import { passing } from "../atomic/atomically.ts";
import { batchesOf } from "../atomic/batches.ts";
import { databaseWrittenBy } from "../atomic/moves/databases.ts";
import { isFreeToSend } from "../atomic/passing.ts";
import { Claims } from "../atomic/protocol/claims.ts";
import { GUARDED, MULTI_KEY, NO_SLOT } from "../backend/call.ts";
import { hasWaiters, wokenWaiters } from "../blocking/index.ts";
import { error } from "../resp/replies.ts";
import type { Reply } from "../resp/reply.ts";
import { ownDenial } from "../rights/index.ts";
import { busyWatchOf, flightOf, preparationFor, runsScript } from "../scripting/index.ts";
import { replyFor } from "../session/execute.ts";
import type { Invocation, Key } from "../session/invocation.ts";
import { countSplitTransaction } from "../session/pin-suggestions.ts";
import { planOrRun } from "../session/policies.ts";
import { Access, Alone, type Decision, type Plan, type Policy, Start } from "../session/policy.ts";
import { recordUseOf } from "../session/record-checks.ts";
import type { Request } from "../session/request.ts";
import type { Queued } from "../session/session.ts";
import { claimSteps, commitInBatch, commitInSteps } from "./across-slots.ts";
import { Blocks } from "./blocks.ts";
import { execute } from "./execution.ts";
import { isLong, mapInSlices, pauseFor } from "./pace.ts";
import { PlainTransaction } from "./plain.ts";
import { rejectionOf, rejectionOfSplit } from "./rejections.ts";
import { databaseOf, endsWithItsBlock, slotsOf, stepsOf } from "./steps.ts";
import { discardedBecauseOf, Transaction } from "./transaction.ts";
import { REFUSE_NEEDS, Watch } from "./watch.ts";

const WITHOUT_MULTI = error("ERR EXEC without MULTI");
const PREVIOUS_ERRORS = error("EXECABORT Transaction discarded because of previous errors.");
const WATCH_NEEDS = "WATCH must be atomic with its transaction";

function writtenBy(queued: Queued[]): string[] | "everything" {
  const written: string[] = [];
  for (const { invocation } of queued) {
    const { command } = invocation;
    if (!command.writes) continue;
    const keys = invocation.written ?? invocation.keys.map((key) => key.stored);
    if (keys === "everything" || (command.has("write") && command.spec.keys.length === 0)) return "everything";
    for (const key of keys) written.push(key);
  }
  return written;
}

function scriptsIn(queued: Queued[]): Invocation[] {
  return queued.map(({ invocation }) => invocation).filter(runsScript);
}

/** The databases that the record must list before these commands write to them. */
function unnoted(queued: Queued[]): Set<number> {
  const databases = new Set<number>();
  for (const { invocation } of queued) {
    const { command, proxy } = invocation;
    if (!command.writes || command.spec.keys.length === 0) continue;
    for (const database of [invocation.database, databaseWrittenBy(invocation)]) {
      if (proxy.record.writable[database] === 0) databases.add(database);
    }
  }
  return databases;
}

async function runQueued(exec: Invocation, queued: Queued[], watch: Watch | undefined): Promise<Reply> {
  const { proxy } = exec;
  if (watch?.refusal) return discardedBecauseOf(watch.refusal);
  if (isLong(queued)) await mapInSlices(queued, ({ invocation }) => invocation.keys);
  for (const database of unnoted(queued)) {
    const failure = await recordUseOf(proxy, database);
    if (failure !== null) return failure;
  }
  const unprepared = await preparationFor(scriptsIn(queued))?.().then(() => null, replyFor);
  if (unprepared) return discardedBecauseOf(unprepared);
  const rejection = rejectionOf(queued);
  if (rejection !== null) return rejection;
  await pauseFor(queued);

  const { cross_slot_transactions: mode } = proxy.settings;
  const steps = stepsOf(queued);
  const slots = slotsOf(steps).union(new Set(watch?.slots));
  const inSteps = steps.some((step) => step.kind === "alone");
  const inOneBlock = slots.size <= 1 && !inSteps;
  const isAtomic = proxy.facts.cluster && (mode !== "split" || inSteps || watch !== undefined);
  const keys = (): Key[] => [...(watch?.keys.values() ?? []), ...steps.flatMap((step) => step.invocation.keys)];
  if (!inOneBlock) {
    const need = mode === "refuse" ? REFUSE_NEEDS : watch !== undefined && !isAtomic ? WATCH_NEEDS : null;
    const refusal = rejectionOfSplit(exec, steps, keys(), need, isAtomic);
    if (refusal !== null) return refusal;
    if (!isAtomic)
      countSplitTransaction(proxy, databaseOf(exec, steps), keys().length > 0 ? keys() : [{ name: "", slot: 0 }]);
  }
  await pauseFor(steps);
  try {
    if (!inOneBlock && isAtomic)
      return await (inSteps || watch ? commitInSteps(exec, steps, watch) : commitInBatch(exec, steps));
    const claims = claimSteps(watch?.claims() ?? new Claims(), steps);
    return await passing(exec, () => execute(steps, new Blocks(exec, steps, watch)), claims);
  } finally {
    noteWrites(exec, queued);
  }
}

/** One block on the shared link needs no barrier, nor does a place in a batch: each keeps the client's order by itself. */
function keepsOrder(exec: Invocation, slots: number[], claim: (claims: Claims) => Claims): boolean {
  const { session, proxy, protocol } = exec;
  const { order } = session;
  // A script that is sent again must not be overtaken.
  if (!flightOf(session).empty) return false;
  if (slots.length <= 1) {
    return order.admits(slots[0] ?? 0, MULTI_KEY | GUARDED) && isFreeToSend(session, () => claim(new Claims()));
  }
  return (
    proxy.settings.cross_slot_transactions === "atomic" &&
    batchesOf(proxy).writes[protocol].admits(session) &&
    slots.every((slot) => order.admits(slot, 0))
  );
}

/** Only the cache and the waiters ask, and the keys' names would cost a plain transaction as much as all the rest. */
function noteWrites(exec: Invocation, queued: Queued[]): void {
  if (exec.proxy.settings.query_cache_enabled || hasWaiters(exec.proxy)) exec.keep().written = writtenBy(queued);
}

class PlainStart extends Start {
  constructor(
    readonly transaction: Transaction,
    readonly plain: PlainTransaction,
  ) {
    super();
  }

  keepsOrder(): boolean {
    return true;
  }

  send(exec: Invocation, request: Request): void {
    this.transaction.end();
    this.plain.start(exec, (reply) => request.onReply(reply));
  }

  plan(exec: Invocation): Plan {
    const merge = (): Promise<Reply> => {
      this.transaction.end();
      return new Promise((answer) => this.plain.start(exec, answer));
    };
    return { parts: [], merge };
  }
}

function pipelined(exec: Invocation): Plan | null {
  const transaction = exec.session.find(Transaction) as Transaction;
  const { queued } = transaction;
  if (unnoted(queued).size > 0 || rejectionOf(queued) !== null) return null;
  if (preparationFor(scriptsIn(queued)) !== null) return null;
  const steps = stepsOf(queued);
  const slots = [...slotsOf(steps)];
  if (!steps.every(endsWithItsBlock) || !keepsOrder(exec, slots, (claims) => claimSteps(claims, steps))) return null;
  if (slots.length > 1 && steps.some(({ invocation }) => ownDenial(invocation) !== null)) return null;
  exec.written = writtenBy(queued);
  return {
    parts: [],
    merge() {
      transaction.end();
      return slots.length <= 1 ? execute(steps, new Blocks(exec, steps)) : commitInBatch(exec, steps);
    },
  };
}

async function run(exec: Invocation): Promise<Reply> {
  const { session } = exec;
  const transaction = session.find(Transaction) as Transaction;
  const watch = session.find(Watch);
  session.drop(transaction);
  try {
    // On a standalone a woken BLMOVE has written its destination by the time that the push is answered.
    const woken = watch === undefined ? null : wokenWaiters(exec.proxy);
    if (woken !== null) await woken;
    const plain = PlainTransaction.of(exec, transaction)?.runAlone(exec, watch);
    return await (plain?.finally(() => noteWrites(exec, transaction.queued)) ??
      runQueued(exec, transaction.queued, watch));
  } finally {
    transaction.end();
  }
}

const ALONE = new Alone(run);
const pipelinedOrAlone = planOrRun(pipelined, run);

function howToRun(exec: Invocation, transaction: Transaction): Decision {
  if (exec.session.watching || isLong(transaction.queued)) return ALONE;
  const plain = PlainTransaction.of(exec, transaction);
  if (plain === null) return pipelinedOrAlone(exec);
  const slots = plain.slot === NO_SLOT ? plain.commands.map(({ slot }) => slot) : [plain.slot];
  if (!keepsOrder(exec, slots, (claims) => plain.claim(claims))) return ALONE;
  noteWrites(exec, plain.commands);
  return new PlainStart(transaction, plain);
}

export const exec: Policy = {
  class: "exact",
  access: Access.read,
  writes: true,
  decide(invocation) {
    const transaction = invocation.session.find(Transaction);
    if (transaction === undefined) return WITHOUT_MULTI;
    const busy = busyWatchOf(invocation.proxy).error;
    if (busy === null && !transaction.failed) return howToRun(invocation, transaction);
    transaction.end();
    return busy === null ? PREVIOUS_ERRORS : discardedBecauseOf(busy);
  },
};
