import type { Reply } from "../resp/reply.ts";

export interface Redirect {
  kind: "MOVED" | "ASK";
  slot: number;
  /** `host:port`, where the host may be empty. */
  address: string;
}

export function parseRedirect(reply: Reply): Redirect | null {
  const match = reply.isError ? /^(MOVED|ASK) (\d+) (\S*:\d+)$/.exec(reply.text) : null;
  return match && { kind: match[1] as Redirect["kind"], slot: Number(match[2]), address: match[3] };
}

/** True for the errors with which a node says "not now" before it runs anything. */
export function isPassingRefusal(reply: Reply, cluster: boolean): boolean {
  const refusals = cluster ? /^(TRYAGAIN|CLUSTERDOWN|LOADING) / : /^(LOADING|READONLY|MASTERDOWN) /;
  // A node ends an error that a script raised with the script's name, and the script may have had effects.
  return reply.isError && refusals.test(reply.text) && !reply.text.includes(" script: ");
}
