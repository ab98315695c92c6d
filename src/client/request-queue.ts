import type { Request } from "../commands/request.ts";
import type { Session } from "../commands/session.ts";

/** A client, as dispatch sees it. */
export interface RequestQueue {
  readonly session: Session;
  readonly idle: boolean;
  enqueue(request: Request): void;
  /** Dispatches nothing until the promise settles. */
  waitFor(preparation: Promise<void>): void;
}
