// What clients ask for, and its way through the protocol, as in atomic/{passing,splits,batches}.ts and transactions/tasks.ts.
//
// An operation is a list of tasks. A task is `{ name, reads, writes, dependent, conditional, routed }`, and a
// write is `[how, key]`. A dependent task reads first, and what it writes tells what it has read. A routed one reads as a
// plain request does, which is how a STORE gets its operands.
import { Claims, claimOf, EVERY_KEY, EVERY_SLOT } from "../../../src/atomic/protocol/claims.ts";
import { transact } from "../../../src/atomic/protocol/commit.ts";
import { Interrupted } from "../../../src/atomic/protocol/sending.ts";
import { isOutcomeUnknown, notRun } from "../../../src/backend/failures.ts";
import { hashKey } from "../../../src/keyspace/key-hash.ts";
import { reservedKey } from "../../../src/keyspace/stored-names.ts";
import { encodeCommand } from "../../../src/resp/frame.ts";
import { ErrorReply, orThrow } from "../../../src/resp/replies.ts";
import { slotOfKey } from "./node.ts";

/** What the task writes after it has read `values`, or null if it then writes nothing. */
export function writtenBy({ name, dependent, conditional }, values) {
  const digest = dependent ? Bun.hash.xxHash32(values.join()) % 10_000 : 0;
  return conditional && digest % 2 === 1 ? null : `${name}=${digest};`;
}

export function operationOf(written) {
  return Number.parseInt(written, 10);
}

export function inventOperation({ scheduler, keys, kinds }, id) {
  const some = (least, most) => scheduler.some(keys, scheduler.between(least, Math.min(most, keys.length)));
  const writes = (hows, least, most) => some(least, most).map((key) => [scheduler.pick(hows), key]);
  const any = ["SET", "APPEND", "APPEND"];
  const tasksOf = {
    get: () => [{ reads: some(1, 1) }],
    write: () => [{ writes: writes(any, 1, 1) }],
    passing: () => tasksOf[scheduler.pick(["get", "write"])](),
    mget: () => [{ reads: some(2, 4) }],
    mset: () => [{ writes: writes(["SET"], 2, 4) }],
    multi: () => [{ reads: some(0, 2), writes: writes(any, 1, 3) }],
    move: () => [{ reads: some(1, 2), writes: writes(any, 1, 2), dependent: true, conditional: scheduler.chance(0.2) }],
    rename: () => [
      { reads: some(1, 1), writes: writes(["RENAME", "RENAME", "SET"], 1, 2), dependent: true, routed: true },
    ],
    steps: () =>
      Array.from({ length: scheduler.between(2, 3) }).flatMap(() =>
        tasksOf[scheduler.pick(["mget", "mset", "multi", "move", "rename"])](),
      ),
  };
  const kind = scheduler.pick(kinds);
  const tasks = tasksOf[kind]().map((task, at) => ({ name: `${id}.${at}`, reads: [], writes: [], ...task }));
  const protocol = scheduler.chance(0.2) ? 3 : 2;
  const claimsAll = kind === "steps" && scheduler.chance(0.1);
  // As when a batch loses a watched transaction, more writes are prepared first, and then not approved.
  const withdrawn = kind === "multi" && scheduler.chance(0.3) ? writes(any, 1, 2) : [];
  return { id, kind, tasks, withdrawn, protocol, claimsAll, needsMemory: scheduler.chance(0.5) };
}

function claimsOf({ tasks, claimsAll, withdrawn = [] }) {
  const claims = claimsAll ? Claims.of(EVERY_SLOT, claimOf(EVERY_KEY, true)) : new Claims();
  for (const { reads, writes } of [...tasks, { reads: [], writes: withdrawn }]) {
    for (const key of reads) claims.add(slotOfKey(key), claimOf(hashKey(key), false));
    for (const [, key] of writes) claims.add(slotOfKey(key), claimOf(hashKey(key), true));
  }
  return claims;
}

const valuesOf = (replies) => replies.map((reply) => orThrow(reply).value());

const commandOf = (task) => (task.reads.length > 0 ? ["GET", task.reads[0]] : [...task.writes[0], writtenBy(task, [])]);

async function runPlain(host, operation) {
  const { gates, router } = host;
  const { tasks, protocol } = operation;
  const claims = claimsOf(operation);
  while (gates.holdsBack(claims) || gates.orderedReads.excludes(protocol)) {
    const late = await (gates.holdsBack(claims) ? gates.turn(claims) : gates.orderedReads.ended());
    if (late && gates.holdsBack(claims)) throw new ErrorReply(late);
  }
  const args = commandOf(tasks[0]);
  return valuesOf([await router.send(slotOfKey(args[1]), args, protocol)]);
}

/** Plain work of two steps, for which later gates wait. */
async function runPassing({ gates, router }, operation) {
  const args = commandOf(operation.tasks[0]);
  using passage = await gates.pass(claimsOf(operation));
  const send = (some) => router.send(slotOfKey(some[1]), some, operation.protocol, { holdsTurn: passage.holds });
  orThrow(await send(["GET", args[1]]));
  return valuesOf([await send(args)]);
}

async function runRead(host, operation) {
  const { gates, router } = host;
  const { tasks, protocol } = operation;
  const claims = claimsOf(operation);
  const { reads } = tasks[0];
  const read = (onDetour) =>
    Promise.all(reads.map((key) => router.send(slotOfKey(key), ["GET", key], protocol, { onDetour })));
  const isOpen = reads.every((key) => router.isOpen(slotOfKey(key), protocol));
  if (isOpen && host.calm && gates.admitsOrderedRead(protocol) && !gates.holdsBack(claims)) {
    const { era } = gates.orderedReads;
    let inOrder = true;
    host.world.count("ordered read");
    gates.orderedReads.begin(protocol);
    const replies = await read(() => (inOrder = false));
    if (gates.orderedReads.end(era) && inOrder) return valuesOf(replies);
  }
  return gates.holding(claims, {}, async (hold) => {
    const replies = await read();
    if (hold.lost) throw new Interrupted(notRun("the gate on its keys was lost while they were read"));
    return valuesOf(replies);
  });
}

function stepOf(kind, args) {
  return { slot: slotOfKey(args[1]), database: 0, command: encodeCommand(args), kind, reply: null };
}

/** Gives the steps, with their replies. */
async function runTask(host, commit, task, protocol, underGate) {
  const reads = task.reads.map((key) => stepOf("read", ["GET", key]));
  const route = async (step, at) =>
    (step.reply = await host.router.send(step.slot, ["GET", task.reads[at]], protocol, { holdsTurn: () => underGate }));
  if (task.dependent) await (task.routed ? Promise.all(reads.map(route)) : commit.write({ steps: reads, protocol }));
  const value = writtenBy(task, task.dependent ? valuesOf(reads.map(({ reply }) => reply)) : []);
  if (value === null) return reads;
  const scratch = [];
  const writes = task.writes.map(([how, key]) => {
    if (how !== "RENAME") return stepOf(how === "SET" ? "blind" : "write", [how, key, value]);
    const slot = slotOfKey(key);
    const copy = reservedKey(slot, `scratch:${host.gates.newId()}`);
    scratch.push({ slot, database: 0, key: copy, command: ["SET", copy, value], size: value.length });
    return stepOf("write", ["RENAME", copy, key]);
  });
  await commit.write({ steps: task.dependent ? writes : [...reads, ...writes], protocol, scratch });
  return [...reads, ...writes];
}

async function attemptTask(host, commit, task, protocol) {
  const steps = await commit.attempt(() => runTask(host, commit, task, protocol, true));
  // A command of several steps turns its error into a reply, and the transaction then throws this.
  if (task.dependent && commit.failure !== null) throw commit.failure;
  return steps;
}

export async function resume(host, commit) {
  host.world.count("resumed");
  while (commit.next < commit.rest.length) await attemptTask(host, commit, commit.rest[commit.next++], 2);
}

function storedOf(task) {
  if (task.writes.length === 0) return null;
  return task.dependent ? task : { ...task, reads: [] };
}

async function runTransaction(host, operation) {
  const { tasks, protocol, needsMemory, withdrawn = [] } = operation;
  const steps = await transact(host.gates, claimsOf(operation), { stepwise: tasks.length > 1 }, async (commit) => {
    commit.needsMemory = needsMemory;
    if (withdrawn.length > 0) {
      const never = ([how, key]) => stepOf(how === "SET" ? "blind" : "write", [how, key, `${operation.id}.9=0;`]);
      await commit.write({
        steps: [...withdrawn, ...tasks[0].writes].map(never),
        protocol,
        approve: async () => false,
      });
    }
    if (tasks.length === 1) return runTask(host, commit, tasks[0], protocol);
    const kept = tasks.map(storedOf);
    const done = [];
    commit.rest = kept.filter((task) => task !== null);
    for (const [at, task] of tasks.entries()) {
      commit.next += Number(kept[at] !== null);
      commit.continues = at < tasks.length - 1;
      done.push(...(await attemptTask(host, commit, task, protocol)));
    }
    return done;
  });
  return steps.map(({ reply }) => (reply === null ? "no reply" : reply.value()));
}

const WAYS = { get: runPlain, write: runPlain, passing: runPassing, mget: runRead };

/** Notes in the operation what its client saw, and when. Until it is answered its outcome is "unknown". */
export async function perform(host, operation) {
  const { world } = host;
  Object.assign(operation, { host, sentAt: ++world.instant, answeredAt: Infinity, outcome: "unknown", ended: false });
  world.history.push(operation);
  const startedAt = host.now();
  world.scheduler.log?.(`${host.worker} begins ${operation.id} ${operation.kind} ${JSON.stringify(operation.tasks)}`);
  try {
    operation.result = await (WAYS[operation.kind] ?? runTransaction)(host, operation);
    operation.outcome = "done";
    operation.answeredAt = ++world.instant;
  } catch (thrown) {
    if (!(thrown instanceof ErrorReply)) world.violations.push(`crash: ${thrown.stack}`);
    else if (!isOutcomeUnknown(thrown.reply)) operation.outcome = "not run";
    operation.result = thrown.message;
  }
  Object.assign(operation, { ended: true, tookMs: host.now() - startedAt });
  world.count(operation.outcome);
  world.scheduler.log?.(`${host.worker} ends ${operation.id} ${operation.outcome} ${JSON.stringify(operation.result)}`);
}
