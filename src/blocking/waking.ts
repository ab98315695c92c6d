// A standalone serves the waiters that a write wakes before it runs another command. Across slots that takes a few
// calls, so the writer's next command that could tell the difference waits for them.
import { hashKey } from "../keyspace/key-hash.ts";
import { splitStoredName } from "../keyspace/stored-names.ts";
import { Count } from "../metrics/counters.ts";
import type { Reply } from "../resp/reply.ts";
import { perform } from "../session/execute.ts";
import type { Invocation } from "../session/invocation.ts";
import { Alone, type Decide, type Decision, type Stage } from "../session/policy.ts";
import { type ProxyContext, perWorker } from "../session/proxy-context.ts";
import { BARRIER, type Request } from "../session/request.ts";
import type { Feature, Restore, Session } from "../session/session.ts";
import { waitAtMost } from "../threads/scheduler.ts";
import { Topic } from "../threads/topic.ts";
import { countMover, countWaitedKey, hasMovers, hasWaiters, mayBeWaitedFor } from "./presence.ts";
import { askEveryWorker, nextTicket, queuesFor } from "./wait-queue.ts";

/** A BLPOP can be stuck on a shard that is down, and must not hold up the client whose RPUSH woke it for longer. */
const LONGEST_HOLD_MS = 500;
/** The commands that can give a list, a sorted set or a stream something for a waiter. */
const FEEDS = new Set(
  `lpush rpush lmove rpoplpush blmove brpoplpush sort zadd zincrby zunionstore zinterstore zdiffstore zrangestore geoadd
  geosearchstore georadius georadiusbymember xadd xgroup|setid rename renamenx copy move restore swapdb eval evalsha fcall exec`.split(
    /\s+/,
  ),
);
/** In a pipeline these do not wait for each other's waiters, or a bulk load would go at one consumer's pace. */
const PUSHES = new Set(["lpush", "rpush", "zadd", "xadd"]);
/** LMOVE and RENAME only take from their source, so no BLPOP on it needs to be waited for. */
const MOVES = new Set(["lmove", "rpoplpush", "blmove", "brpoplpush", "rename", "renamenx"]);

/** A waiter's move, from its start until the waiters of its destination have been served in turn. */
interface WaiterMove {
  source: string;
  ticket: number;
  end: Promise<void>;
}

interface Question {
  /** Stored names. */
  keys: string[];
  /** Waiters that came later are not waited for. */
  before: number;
  /** Nor are BLMOVEs that began earlier, or two between the same lists would wait for each other. */
  after: number;
}

const waiterMovesOf = perWorker(() => new Set<WaiterMove>());
/** Of the writes that have been answered, and whose waiters are being served. */
const servingsOf = perWorker(() => new Set<Promise<void>>());
const waitersServed = new Topic<Question, void>("waiters served");

async function serve(proxy: ProxyContext, { keys, before, after }: Question): Promise<void> {
  await Promise.all(keys.flatMap((key) => queuesFor(proxy, key).map((queue) => queue.serveBefore(before))));
  const moves = [...waiterMovesOf(proxy)].filter(({ source, ticket }) => ticket > after && keys.includes(source));
  await Promise.all(moves.map(({ end }) => end));
}

export function serveWakings(proxy: ProxyContext): void {
  waitersServed.serve((question) => serve(proxy, question));
}

/** Resolves once the keys' present waiters have taken what there is. Never rejects. */
async function awaitWaiters(proxy: ProxyContext, keys: string[], after = 0): Promise<void> {
  const question = { keys, before: proxy.counters.total(Count.wait_tickets_total) + 1, after };
  await waitAtMost(LONGEST_HOLD_MS, askEveryWorker(proxy, waitersServed, question, serve)).catch(() => {});
}

/** Resolves once the waiters are served that this worker's clients have woken so far. Null if they are. */
export function wokenWaiters(proxy: ProxyContext): Promise<unknown> | null {
  const servings = servingsOf(proxy);
  return servings.size === 0 ? null : Promise.all(servings);
}

/** Runs a waiter's move from the command's first key to its second, so that whoever woke it can follow the element. */
export function moveForWaiter({ proxy, keys }: Invocation, move: () => Promise<Reply>): Promise<Reply> {
  const [source, destination] = keys;
  const ticket = nextTicket(proxy);
  const count = (change: 1 | -1): void => {
    countWaitedKey(proxy, source.name, change);
    countMover(proxy, change);
  };
  const moved = move();
  const end = moved.then(async () => {
    if (mayBeWaitedFor(proxy, hashKey(destination.name))) await awaitWaiters(proxy, [destination.stored], ticket);
    waiterMovesOf(proxy).delete(waiterMove);
    count(-1);
  });
  const waiterMove = { source: source.stored, ticket, end };
  waiterMovesOf(proxy).add(waiterMove);
  count(1);
  return moved;
}

/** One client's writes whose waiters may not have been served yet. */
class Waking implements Feature {
  readonly #session: Session;
  /** Stored names. */
  readonly #keys = new Set<string>();
  #unanswered = 0;
  #served: Promise<void> | null = null;

  constructor(session: Session) {
    this.#session = session;
  }

  decide(invocation: Invocation, next: Decide): Decision {
    if (!this.#couldTell(invocation)) return next(invocation);
    return new Alone(async (kept) => {
      await this.#served;
      return perform(kept, next);
    });
  }

  release(): void {}

  carryOver(): Restore {
    this.#session.drop(this);
    return () => {};
  }

  onSent(keys: string[]): void {
    for (const key of keys) this.#keys.add(key);
    this.#unanswered++;
  }

  onAnswered(): void {
    if (--this.#unanswered > 0) return;
    const { proxy } = this.#session;
    const served = awaitWaiters(proxy, [...this.#keys]).then(() => {
      servingsOf(proxy).delete(served);
      if (this.#served === served && this.#unanswered === 0) this.#session.drop(this);
    });
    servingsOf(proxy).add(served);
    this.#served = served;
  }

  #couldTell({ command, keys, proxy }: Invocation): boolean {
    if (PUSHES.has(command.name) && this.#unanswered > 0) return false;
    if (FEEDS.has(command.name) || keys.length === 0 || hasMovers(proxy)) return true;
    return keys.some(({ stored }) => this.#keys.has(stored));
  }
}

/** The stored names of the keys that a command fills and that may have waiters. */
function waitedKeys(invocation: Invocation): string[] {
  const { command, footprint, written, proxy } = invocation;
  if (Array.isArray(written)) {
    return written.filter((stored) => mayBeWaitedFor(proxy, hashKey(splitStoredName(stored)?.key ?? stored)));
  }
  const waited: string[] = [];
  for (let key = MOVES.has(command.name) ? 1 : 0; key < footprint.count; key++) {
    if (mayBeWaitedFor(proxy, invocation.hashOfKey(key))) waited.push(invocation.keys[key].stored);
  }
  return waited;
}

/** Call it before the client's next command starts. If the command may wake anyone, call the result when it is answered. */
function followWaiters(invocation: Invocation): (() => void) | null {
  const keys = hasWaiters(invocation.proxy) ? waitedKeys(invocation) : [];
  if (keys.length === 0) return null;
  const waking = invocation.session.feature(Waking);
  waking.onSent(keys);
  return () => waking.onAnswered();
}

function onStart(invocation: Invocation, request: Request): void {
  // What a command that runs alone has written is known only when it ends.
  const onAnswered = (request.flags & BARRIER) !== 0 ? () => followWaiters(invocation)?.() : followWaiters(invocation);
  if (onAnswered !== null) request.beforeAnswer(onAnswered);
}

export const wakingWaiters: Stage = { observer: ({ name }) => (FEEDS.has(name) ? onStart : null) };
