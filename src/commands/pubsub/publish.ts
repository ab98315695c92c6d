import { PUBLISHED } from "../../keyspace/published-mark.ts";
import { integer } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import { sendPlan } from "../execute.ts";
import type { Invocation } from "../invocation.ts";
import { Access, type Plan, type Policy } from "../policy.ts";
import { countTapsHearing } from "./introspection.ts";
import { carriesNotifications } from "./notifications.ts";
import type { Kind } from "./source.ts";
import { slotOf } from "./taps.ts";

function planOf(kind: Kind, { proxy, args }: Invocation): Plan {
  const [name, channel, payload] = args;
  const slot = slotOf(proxy.mapping, kind, channel);
  if (kind === "sharded" || proxy.mapping.transparent || !carriesNotifications(proxy.mapping, channel)) {
    return { parts: [{ slot, args, flags: 0 }], merge: ([reply]) => reply };
  }
  return {
    parts: [{ slot, args: [name, channel, PUBLISHED + payload], flags: 0 }],
    merge: async ([reply]) =>
      reply.isError ? reply : integer(Math.max(0, reply.integer - (await countTapsHearing(proxy, slot, channel)))),
  };
}

/** To the channel's owner, which is the one node that has all its subscribers. */
export function publishing(kind: Kind, note: string): Policy {
  return {
    class: "exact",
    note,
    access: Access.write,
    // A message often announces the writes before it, and those may be on their way to another shard.
    plan: (invocation) =>
      invocation.session.pendingWrites > 0 && invocation.proxy.facts.cluster ? null : planOf(kind, invocation),
    run: (invocation) => new Promise<Reply>((resolve) => sendPlan(invocation, planOf(kind, invocation), resolve)),
    planInTransaction: (invocation) => planOf(kind, invocation),
  };
}
