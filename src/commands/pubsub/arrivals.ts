import { Topic } from "../../threads/topic.ts";
import { type ProxyContext, perWorker } from "../proxy-context.ts";

const CELLS = 4096;
/** A shard that is slow to take a subscription holds up the channel's publishers for no longer than this. */
const LONGEST_WAIT_MS = 1000;

const exchange = new Topic<[number, Float64Array], [number, Float64Array]>("tables of arriving subscribers");

function cellOf(channel: string): number {
  return Bun.hash.crc32(channel) % CELLS;
}

/**
 * Channels whose first subscriber is on its way to a node, over all workers. Clients such as Celery send SUBSCRIBE and
 * ask for the message without waiting for the confirmation. A standalone has subscribed them by the time it is
 * published, but here a link may have to be opened first, so PUBLISH waits.
 */
class Arrivals {
  /** By a hash of the channel: the time until which to wait, or 0. Each worker writes only its own table. */
  readonly #own = new Float64Array(new SharedArrayBuffer(CELLS * Float64Array.BYTES_PER_ELEMENT));
  readonly #tables: Float64Array[] = [];
  readonly #worker: number;

  constructor({ workerIndex }: ProxyContext) {
    this.#worker = workerIndex;
    this.#tables[workerIndex] = this.#own;
  }

  async start(): Promise<void> {
    exchange.serve(([worker, table]) => {
      this.#tables[worker] = table;
      return [this.#worker, this.#own];
    });
    for (const [worker, table] of await exchange.askWorkers([this.#worker, this.#own])) this.#tables[worker] = table;
  }

  async announce<Outcome>(channel: string, subscribing: Promise<Outcome>): Promise<Outcome> {
    const cell = cellOf(channel);
    const until = Date.now() + LONGEST_WAIT_MS;
    this.#own[cell] = until;
    const outcome = await subscribing;
    if (this.#own[cell] === until) this.#own[cell] = 0;
    return outcome;
  }

  expects(channel: string): boolean {
    const cell = cellOf(channel);
    return this.#tables.some((table) => table[cell] !== 0 && table[cell] > Date.now());
  }

  /** Waits for those that are on their way now, and not for later ones. */
  async arrived(channel: string): Promise<void> {
    const cell = cellOf(channel);
    const marks = this.#tables.map((table) => table[cell]);
    while (marks.some((until, worker) => until > Date.now() && this.#tables[worker][cell] === until))
      await Bun.sleep(1);
  }
}

export const arrivalsOf = perWorker((proxy) => new Arrivals(proxy));
