// The two ways in which a call can go unanswered. A caller that writes must tell them apart.
import { error } from "../resp/replies.ts";
import type { Reply } from "../resp/reply.ts";

const NOT_RUN = "the command was not run";
const UNKNOWN = "the command may or may not have run";

export function notRun(cause: string): Reply {
  return error(`ERR ${cause}; ${NOT_RUN}`);
}

/** For a call that was still being redirected at its deadline. */
export function unsettled(slot: number): Reply {
  return notRun(`slot ${slot} is still moving between shards`);
}

export function outcomeUnknown(cause: string): Reply {
  return error(`ERR ${cause}; ${UNKNOWN}`);
}

export function isOutcomeUnknown(reply: Reply): boolean {
  return reply.isError && reply.text.endsWith(UNKNOWN);
}

export function isNotRun(reply: Reply): boolean {
  return reply.isError && reply.text.endsWith(NOT_RUN);
}
