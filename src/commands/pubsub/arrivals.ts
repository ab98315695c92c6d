import type { Settings } from "../../config/parameters.ts";
import { pulse } from "../../sockets/poller.ts";
import { FollowedLoop } from "../../sockets/pulse.ts";
import { Topic } from "../../threads/topic.ts";
import { type ProxyContext, perWorker } from "../proxy-context.ts";
import type { Connection } from "../session.ts";
import type { Kind } from "./source.ts";

/** Channels share cells by a hash of their names. One more stands for all patterns. */
const CHANNEL_CELLS = 16384;
const PATTERN_CELL = CHANNEL_CELLS;
const NOBODY = 0n;
/** A shard that is slow to take a subscription holds up publishers for no more than this share of `backend_timeout`. */
const LONGEST_WAIT = 0.2;

/** A worker's shared memory. */
interface Shown {
  worker: number;
  table: BigInt64Array;
  pulse: Int32Array;
}

/** For a connection's input up to `inputEnd`: the time by which every subscriber that came before it was announced. */
interface Cutoff {
  inputEnd: number;
  time: number;
}

const exchange = new Topic<Shown, Shown>("tables of arriving subscribers");

function cellOf(channel: string): number {
  return Bun.hash.crc32(channel) % CHANNEL_CELLS;
}

/**
 * Subscriptions that have reached the proxy and are not yet in force, over all workers. Clients such as Celery send
 * SUBSCRIBE and ask for the message without waiting for the confirmation. A standalone has subscribed them by the time
 * it is published, but here that takes a round trip or more, so PUBLISH waits.
 */
class Arrivals {
  /** By cell: when the oldest of this worker's was announced. Each worker writes only its own table. */
  readonly #own = new BigInt64Array(new SharedArrayBuffer((PATTERN_CELL + 1) * BigInt64Array.BYTES_PER_ELEMENT));
  /** By cell: how many were announced at each time, oldest first. */
  readonly #announced = new Map<number, Map<number, number>>();
  readonly #tables = new Map<number, BigInt64Array>();
  readonly #loops = new Map<number, FollowedLoop>();
  readonly #cutoffs = new WeakMap<Connection, Cutoff>();
  readonly #worker: number;
  readonly #settings: Settings;

  constructor({ workerIndex, settings }: ProxyContext) {
    this.#worker = workerIndex;
    this.#settings = settings;
  }

  get #longestWaitMs(): number {
    return this.#settings.backend_timeout * LONGEST_WAIT;
  }

  async start(): Promise<void> {
    const own = { worker: this.#worker, table: this.#own, pulse: pulse.cells };
    this.#meet(own);
    exchange.serve((shown) => {
      this.#meet(shown);
      return own;
    });
    for (const shown of await exchange.askWorkers(own)) this.#meet(shown);
  }

  #meet(shown: Shown): void {
    this.#tables.set(shown.worker, shown.table);
    this.#loops.set(shown.worker, new FollowedLoop(shown.pulse));
  }

  /** Publishers wait until the result is disposed of. */
  announce(kind: Kind, names: string[]): Disposable {
    const cells = kind === "pattern" ? [PATTERN_CELL] : names.map(cellOf);
    const since = Date.now();
    for (const cell of cells) this.#count(cell, since, 1);
    const withdraw = (): void => {
      clearTimeout(overdue);
      for (const cell of cells.splice(0)) this.#count(cell, since, -1);
    };
    const overdue = setTimeout(withdraw, this.#longestWaitMs);
    return { [Symbol.dispose]: withdraw };
  }

  /**
   * What the connection's next command must wait for before it publishes on the channel, or null. Only subscribers that
   * came before the command count, so a steady stream of new ones delays a pipeline once and not at every command.
   */
  aheadOf(connection: Connection, channel: string): Promise<unknown> | null {
    const cutoff = this.#cutoffs.get(connection);
    if (cutoff === undefined || connection.commandEnd > cutoff.inputEnd)
      return this.#setCutoff(connection) ?? this.aheadOf(connection, channel);
    return this.#aheadIn(cellOf(channel), cutoff) ?? this.#aheadIn(PATTERN_CELL, cutoff);
  }

  /** While one worker lags, another can carry the round trips between SUBSCRIBE and PUBLISH. This one may be either. */
  #setCutoff(connection: Connection): Promise<void> | null {
    const { inputEnd } = connection;
    const reading: Promise<void>[] = [];
    for (const loop of this.#loops.values()) {
      const catchingUp = loop.catchUp(this.#longestWaitMs);
      if (catchingUp !== null) reading.push(catchingUp);
    }
    const set = (): void => void this.#cutoffs.set(connection, { inputEnd, time: Date.now() });
    if (reading.length > 0) return Promise.all(reading).then(set);
    set();
    return null;
  }

  #aheadIn(cell: number, cutoff: Cutoff): Promise<unknown> | null {
    for (const table of this.#tables.values()) {
      const since = table[cell];
      if (since === NOBODY || since > cutoff.time) continue;
      // A worker that is stuck or has crashed withdraws nothing.
      const leftMs = Number(since) + this.#longestWaitMs - Date.now();
      if (leftMs > 0) return Promise.resolve(Atomics.waitAsync(table, cell, since, leftMs).value);
    }
    return null;
  }

  #count(cell: number, since: number, change: 1 | -1): void {
    const counts = this.#announced.getOrInsertComputed(cell, () => new Map());
    const count = (counts.get(since) ?? 0) + change;
    if (count > 0) counts.set(since, count);
    else counts.delete(since);
    if (counts.size === 0) this.#announced.delete(cell);
    const [oldest = NOBODY] = counts.keys();
    if (Atomics.exchange(this.#own, cell, BigInt(oldest)) === BigInt(since) && count === 0)
      Atomics.notify(this.#own, cell);
  }
}

export const arrivalsOf = perWorker((proxy) => new Arrivals(proxy));
