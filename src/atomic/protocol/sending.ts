// Gets one call to the primary of its slot, in a few redirects or not at all.
import { notRun, unsettled } from "../../backend/failures.ts";
import { ErrorReply } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import type { Call, Host, Primary } from "./host.ts";

const MOST_REDIRECTS = 2;

/** Nothing of the step that throws this has run, and the work may succeed under a new gate. */
export class Interrupted extends ErrorReply {
  constructor(
    reply: Reply,
    /** Since when the cause has lasted, if that is known. */
    readonly since = Number.POSITIVE_INFINITY,
  ) {
    super(reply);
  }
}

export function primaryOf(host: Host, slot: number): Primary {
  const node = host.primaryOf(slot);
  if (node === null) throw new Interrupted(notRun(`no shard serves slot ${slot}`));
  return node;
}

/** A call, or what makes one for the node that is to get it. */
export type Sendable = Call | ((node: Primary) => Call);

/** `vet` throws for a node that the call must not go to. */
export async function send(host: Host, slot: number, given: Sendable, vet?: (node: Primary) => void): Promise<Reply> {
  let importer: Primary | null = null;
  for (let redirects = 0; ; redirects++) {
    const node: Primary = importer ?? primaryOf(host, slot);
    const call = typeof given === "function" ? given(node) : given;
    vet?.(node);
    const reply: Reply = await host.send(node, call, importer !== null);
    const away = reply.isError ? host.turnedAway(reply, node, slot) : null;
    if (away === null) return reply;
    if (!away.redirected) throw new Interrupted(reply);
    importer = away.importer;
    if (redirects === MOST_REDIRECTS || (call.settledOnly && importer !== null)) throw new Interrupted(unsettled(slot));
  }
}

/** As `Promise.all`, but it fails only once all have ended: no gate may open while a call is on its way. */
export async function all<Result>(promises: Promise<Result>[]): Promise<Result[]> {
  try {
    return await Promise.all(promises);
  } catch (thrown) {
    await Promise.allSettled(promises);
    throw thrown;
  }
}

/** So many calls are started in one turn. A commit in every slot would otherwise hold up the worker's other clients. */
export const CALLS_IN_A_TURN = 1024;

/** Resolves once the sockets that are ready have been read. */
export function nextTurn(host: Host): Promise<void> {
  return new Promise((resolve) => host.atEndOfTurn(() => host.atEndOfTurn(resolve)));
}

/** `items.map(call)`, spread over as many turns as it needs. */
export function paced<Item, Result>(
  host: Host,
  items: Item[],
  call: (item: Item) => Promise<Result>,
): Promise<Result>[] {
  let turn: Promise<void> | null = null;
  return items.map((item, at) => {
    if (at % CALLS_IN_A_TURN === 0 && items.length > CALLS_IN_A_TURN)
      turn = turn?.then(() => nextTurn(host)) ?? nextTurn(host);
    return turn === null ? call(item) : turn.then(() => call(item));
  });
}
