import { gatedAcrossSlots } from "../atomic/atomically.ts";
import { atomicAcrossSlots } from "../atomic/splits.ts";
import { Planned } from "../session/execute.ts";
import { oneSlotPlan } from "../session/forward.ts";
import { alone, planned } from "../session/policies.ts";
import { Access, Alone, type Family, type Policy } from "../session/policy.ts";
import { tryingFirst } from "./busy-queue.ts";
import {
  blockingPop,
  type Pop,
  popInKeyOrder,
  popInTransaction,
  undoListMultiPop,
  undoListPop,
  undoSortedPop,
} from "./pops.ts";
import { destroyGroup, StreamRead } from "./streams.ts";
import { clientUnblock, serveUnblocking } from "./unblock.ts";
import { serveWaitQueues } from "./wait-queue.ts";
import { serveWakings } from "./waking.ts";

export { hasWaiters } from "./presence.ts";
export { wakingWaiters, wokenWaiters } from "./waking.ts";

function blocking(pop: Pop, firstTry?: "LPOP" | "RPOP"): Policy {
  const waiting = new Alone(
    (invocation) => (invocation.inTransaction ? popInTransaction : blockingPop)(invocation, pop),
    firstTry && tryingFirst(firstTry, pop),
  );
  return {
    class: "exact",
    ownGates: true,
    decide(invocation) {
      // Without keys it is malformed, and cannot block.
      const plan = invocation.inTransaction || invocation.footprint.count === 0 ? oneSlotPlan(invocation.keep()) : null;
      return plan === null ? waiting : new Planned(plan);
    },
  };
}

const streamRead: Policy = atomicAcrossSlots(
  planned(
    (invocation) => new StreamRead(invocation).plan(),
    (invocation) => new StreamRead(invocation).run(),
    { ownGates: true },
  ),
);

export const blockingCommands: Family = {
  policies: {
    blpop: blocking({ kind: "list", timeoutAt: -1, undo: undoListPop("LPUSH") }, "LPOP"),
    brpop: blocking({ kind: "list", timeoutAt: -1, undo: undoListPop("RPUSH") }, "RPOP"),
    blmpop: blocking({ kind: "list", timeoutAt: 1, undo: undoListMultiPop }),
    bzpopmin: blocking({ kind: "zset", timeoutAt: -1, undo: undoSortedPop }),
    bzpopmax: blocking({ kind: "zset", timeoutAt: -1, undo: undoSortedPop }),
    bzmpop: blocking({ kind: "zset", timeoutAt: 1, undo: undoSortedPop }),
    blmove: blocking({ kind: "list", timeoutAt: -1, asMove: (args) => ["LMOVE", ...args.slice(1, 5)] }),
    brpoplpush: blocking({ kind: "list", timeoutAt: -1, asMove: (args) => ["RPOPLPUSH", args[1], args[2]] }),
    lmpop: gatedAcrossSlots(popInKeyOrder),
    zmpop: gatedAcrossSlots(popInKeyOrder),
    xread: streamRead,
    xreadgroup: streamRead,
    "xgroup|destroy": { class: "exact", decide: (invocation) => new Planned(destroyGroup(invocation.keep())) },
    "client|unblock": alone(clientUnblock, { class: "per proxy", access: Access.admin }),
  },
  start(proxy) {
    serveWaitQueues(proxy);
    serveUnblocking(proxy);
    serveWakings(proxy);
  },
};
