// Keys across slots: wait in each key's line, and take with a command that does not block.
import { REPEATABLE } from "../../backend/call.ts";
import { nilArray } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import type { Invocation, Key } from "../invocation.ts";
import { awaitTurn, type Interest, Line, nextTicket } from "./lines.ts";
import type { Wait } from "./wait.ts";

/** Gives the command's reply, or null if the key has nothing for it. */
export type Take = (key: Key) => Promise<Reply | null>;

export async function park(
  invocation: Invocation,
  wait: Wait,
  keys: Key[],
  interestIn: (key: Key) => Interest,
  take: Take,
): Promise<Reply> {
  const { proxy, protocol } = invocation;
  let resume = (): void => {};
  const waiter = { ticket: nextTicket(proxy), wake: () => resume() };
  const lines = wait.over ? [] : keys.map((key) => Line.join(invocation, key, interestIn(key), waiter));
  try {
    if (!wait.over) wait.block();
    while (!wait.over) {
      const at = lines.findIndex((line) => line.stirred);
      const line: Line | undefined = lines[at];
      if (line?.first !== waiter) {
        // Older waiters may leave something of a key that this one prefers, so it takes from no later key meanwhile.
        line?.observe(waiter);
        await new Promise<void>((resolve) => {
          resume = wait.onEnd = resolve;
        });
        continue;
      }
      const { stirs } = line;
      const hasTurn = await new Promise<boolean>((resolve, reject) => {
        wait.onEnd = () => resolve(false);
        if (line.interest.solitary) resolve(true);
        else awaitTurn(proxy, line.id, waiter.ticket).then(resolve, reject);
      });
      if (wait.over || lines.find((other) => other.stirred) !== line) continue;
      const reply = hasTurn ? await take(keys[at]) : null;
      if (reply !== null) return reply;
      line.settle(stirs);
    }
    // A timeout says that every key stayed empty, which nobody knows of a key that could not be watched.
    return wait.interruption ?? lines.find((line) => line.failure !== null)?.failure ?? nilArray(protocol);
  } finally {
    for (const line of lines) line.leave(waiter);
  }
}

/** Inside MULTI a blocking command answers at once, with the reply and the errors that it would otherwise give. */
export async function withoutBlocking(invocation: Invocation, slot: number, args: string[]): Promise<Reply> {
  const options = invocation.callOptions(invocation.command.callFlags & REPEATABLE);
  const { reply, queueError } = await invocation.proxy.backend.transact(slot, [args], options);
  return queueError ?? reply.elements()[0] ?? reply;
}

export function isWrongType(reply: Reply): boolean {
  return reply.isError && reply.text.startsWith("WRONGTYPE");
}
