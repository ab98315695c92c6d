import type { Request } from "../commands/request.ts";
import type { Session } from "../commands/session.ts";

/** A client, as dispatch sees it. */
export interface RequestQueue {
  readonly session: Session;
  readonly idle: boolean;
  enqueue(request: Request): void;
  /** A reply that needs no place in the queue, as that is empty. It must be small enough to be copied. */
  answerWhileIdle(commandId: number, reply: Buffer): void;
  /** Dispatches nothing until the promise settles. */
  waitFor(preparation: Promise<unknown>): void;
}
