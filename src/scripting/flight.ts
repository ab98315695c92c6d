// One client's pipelined runs, of which some must be taken up again: their node lacked them, or they left their slot.
import type { Reply } from "../resp/reply.ts";
import { replyOf } from "../session/execute.ts";
import type { Session } from "../session/session.ts";

export interface Unfinished {
  slot: number;
  /** Its reply if a later run of its slot has been served, where it must not run after that. */
  ifOvertaken: Reply | null;
  overtaken?: boolean;
  finish(overtaken: boolean): Promise<Reply>;
  settle(reply: Reply): void;
}

/** The client's later commands wait until `work` has ended. */
export async function holdingBack<Result>({ order }: Session, work: () => Promise<Result>): Promise<Result> {
  while (order.gated !== null) await order.gated.ended.promise;
  const ended = Promise.withResolvers<void>();
  order.gated = { batch: ended, count: 1, ended };
  try {
    return await work();
  } finally {
    order.gated = null;
    ended.resolve();
  }
}

/** They are taken up in order, once all are answered. The client's other commands for their slots wait as behind any multi-key call. */
export class Flight {
  #owed = 0;
  #unfinished: Unfinished[] = [];
  #allAnswered = (): void => {};

  constructor(readonly session: Session) {}

  get empty(): boolean {
    return this.#owed === 0 && this.#unfinished.length === 0;
  }

  onSent(): void {
    this.#owed++;
  }

  onServed(slot: number): void {
    if (this.#unfinished.length > 0) {
      const isOvertaken = (run: Unfinished): boolean => run.slot === slot && run.ifOvertaken !== null;
      const { true: overtaken = [], false: others = [] } = Object.groupBy(
        this.#unfinished,
        (run) => `${isOvertaken(run)}`,
      );
      this.#unfinished = others;
      for (const run of others) run.overtaken = true;
      for (const { settle, ifOvertaken } of overtaken) settle(ifOvertaken as Reply);
    }
    this.#onAnswered();
  }

  onUnfinished(run: Unfinished): void {
    if (this.#unfinished.push(run) === 1) void holdingBack(this.session, () => this.#finishAll());
    this.#onAnswered();
  }

  #onAnswered(): void {
    if (--this.#owed === 0) this.#allAnswered();
  }

  async #finishAll(): Promise<void> {
    // The run that began this is still counted.
    await Promise.resolve();
    if (this.#owed > 0) await new Promise<void>((resolve) => (this.#allAnswered = resolve));
    for (const { finish, settle, overtaken = false } of this.#unfinished.splice(0))
      settle(await replyOf(() => finish(overtaken)));
  }
}

const flights = new WeakMap<Session, Flight>();
/** A client's runs come in a row, and so do their replies. */
let last: Flight | undefined;

export function flightOf(session: Session): Flight {
  if (last?.session !== session) last = flights.get(session) ?? flights.getOrInsert(session, new Flight(session));
  return last;
}
