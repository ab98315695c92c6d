// Who waits for which key, when a command's keys span slots and no node can keep the line.
import type { Watcher } from "../../backend/key-watch.ts";
import { Count } from "../../metrics/counters.ts";
import type { Reply } from "../../resp/reply.ts";
import { Topic } from "../../threads/topic.ts";
import type { Invocation, Key } from "../invocation.ts";
import { type ProxyContext, perWorker } from "../proxy-context.ts";

const REARM_MS = 100;
const NO_SUCH_KEY = -2;

/** Waiters share a line when what one of them fails to find, none would. */
export interface Interest {
  /** Such as "list", or one consumer group. */
  kind: string;
  /** The key's removal is news too. */
  needsKey?: true;
  /** No other waiter has this kind, so there is no turn to wait for. */
  solitary?: true;
}

interface Waiter {
  /** Its place among the waiters of all workers. */
  readonly ticket: number;
  wake(): void;
}

/** Greater than any that a worker has drawn before. Workers' clocks differ by milliseconds, so they cannot serve. */
export function nextTicket({ counters }: ProxyContext): number {
  counters.add(Count.wait_tickets_total);
  return counters.total(Count.wait_tickets_total);
}

export function lineId({ names }: Invocation, key: Key, { kind }: Interest): string {
  return `${names.backendDatabase} ${key.stored.length} ${key.stored} ${kind}`;
}

const linesOf = perWorker(() => new Map<string, Line>());

/** One worker's waiters for one key, oldest first. A change wakes only the first, and each that leaves wakes the next. */
export class Line implements Watcher {
  /** The key may have something for the first waiter. */
  stirred = false;
  /** Counts the looks that stirred it. */
  stirs = 0;
  /** Why the key cannot be watched at present. */
  failure: Reply | null = null;
  readonly #waiters = new Set<Waiter>();
  #observers: Waiter[] = [];
  #retry: Timer | undefined;

  private constructor(
    readonly proxy: ProxyContext,
    readonly id: string,
    readonly backendDatabase: number,
    readonly key: Key,
    readonly interest: Interest,
  ) {}

  static join(invocation: Invocation, key: Key, interest: Interest, waiter: Waiter): Line {
    const { proxy, names } = invocation;
    const line = linesOf(proxy).getOrInsertComputed(
      lineId(invocation, key, interest),
      (id) => new Line(proxy, id, names.backendDatabase, key, interest),
    );
    const opens = line.#waiters.size === 0;
    line.#waiters.add(waiter);
    if (opens) void line.look();
    return line;
  }

  get first(): Waiter | undefined {
    return this.#waiters.values().next().value;
  }

  leave(waiter: Waiter): void {
    if (!this.#waiters.delete(waiter)) return;
    if (this.#waiters.size === 0) {
      linesOf(this.proxy).delete(this.id);
      this.proxy.keyWatch.unwatch(this.key.stored, this);
      clearTimeout(this.#retry);
    }
    if (this.stirred) this.first?.wake();
    this.#notify();
  }

  onChange(): void {
    void this.look();
  }

  /** Arms the watch, and only then lets anyone try: a change in between would go unheard. */
  async look(): Promise<void> {
    if (this.#waiters.size === 0) return;
    const ttl = await this.proxy.keyWatch.watch(this.key.slot, this.backendDatabase, this.key.stored, this);
    this.failure = ttl.isError ? ttl.detach() : null;
    clearTimeout(this.#retry);
    if (ttl.isError) {
      this.#retry = setTimeout(() => this.look(), REARM_MS);
    } else if (ttl.integer !== NO_SUCH_KEY || this.interest.needsKey) {
      this.stirred = true;
      this.stirs++;
      this.first?.wake();
    }
  }

  /** A try that began at `stirs` found nothing. */
  settle(stirs: number): void {
    if (stirs !== this.stirs) return;
    this.stirred = false;
    this.#notify();
  }

  /** Wakes it once, when the line has settled or no older waiter is left. */
  observe(observer: Waiter): void {
    this.#observers.push(observer);
  }

  /** Lets the waiters older than `ticket` take what there is. Resolves with whether one of them is left without. */
  async serveBefore(ticket: number): Promise<boolean> {
    const hasOlder = (): boolean => this.#oldestTicket < ticket;
    // The asker has seen a change that may not have been heard here yet.
    if (hasOlder()) await this.look();
    if (hasOlder() && this.stirred) await new Promise<void>((wake) => this.observe({ ticket, wake }));
    return hasOlder() && this.failure === null;
  }

  get #oldestTicket(): number {
    return this.first?.ticket ?? Number.POSITIVE_INFINITY;
  }

  #notify(): void {
    const upTo = this.stirred ? this.#oldestTicket : Number.POSITIVE_INFINITY;
    if (!this.#observers.some(({ ticket }) => ticket <= upTo)) return;
    for (const observer of this.#observers) if (observer.ticket <= upTo) observer.wake();
    this.#observers = this.#observers.filter(({ ticket }) => ticket > upTo);
  }
}

interface Turn {
  id: string;
  ticket: number;
}

const turns = new Topic<Turn, boolean>("blocking turn");
const groupChanges = new Topic<string, void>("consumer group changed");

async function serveBefore(proxy: ProxyContext, { id, ticket }: Turn): Promise<boolean> {
  return (await linesOf(proxy).get(id)?.serveBefore(ticket)) ?? false;
}

export function serveLines(proxy: ProxyContext): void {
  turns.serve((turn) => serveBefore(proxy, turn));
  groupChanges.serve((id) => linesOf(proxy).get(id)?.onChange());
}

/**
 * Lets the older waiters of every worker go first. Each waits only for older ones, so none can wait in a circle.
 * Resolves with false if one of them still waits: the key was empty, and whatever comes next is that waiter's.
 */
export async function awaitTurn(proxy: ProxyContext, id: string, ticket: number): Promise<boolean> {
  if (proxy.counters.total(Count.blocked_clients) === 0) return true;
  if (proxy.settings.workers === 1) return !(await serveBefore(proxy, { id, ticket }));
  return !(await turns.askWorkers({ id, ticket })).includes(true);
}

/** For a change on which the key watch is silent. */
export async function stirEverywhere(id: string): Promise<void> {
  await groupChanges.askWorkers(id);
}
