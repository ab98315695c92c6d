import { MARKER, PUBLISHED } from "../../keyspace/stored-names.ts";
import { integer, OK, orThrow } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import { sendPlan } from "../execute.ts";
import type { Invocation } from "../invocation.ts";
import { Access, type Plan, type Policy } from "../policy.ts";
import type { ProxyContext } from "../proxy-context.ts";
import { arrivalsOf } from "./arrivals.ts";
import { LAST_RETRY_MS } from "./feeds.ts";
import { handoversOf, SETTLE_MS } from "./handovers.ts";
import { countTapsHearing } from "./introspection.ts";
import { carriesNotifications } from "./notifications.ts";
import type { Kind } from "./source.ts";
import { homeSlot } from "./taps.ts";

function planOf(kind: Kind, { proxy, args }: Invocation): Plan {
  const [name, channel, payload] = args;
  const slot = homeSlot(proxy.mapping, kind, channel);
  // One node repeats nothing, so there the mark is needed only for what would pass for a stored name.
  const harmless = proxy.mapping.transparent && !channel.includes(MARKER) && !payload.startsWith(MARKER);
  if (kind === "sharded" || harmless || !carriesNotifications(proxy.mapping, channel)) {
    return { parts: [{ slot, args, flags: 0 }], merge: ([reply]) => reply };
  }
  return {
    parts: [{ slot, args: [name, channel, PUBLISHED + payload], flags: 0 }],
    merge: async ([reply]) =>
      reply.isError ? reply : integer(Math.max(0, reply.integer - (await countTapsHearing(proxy, slot, channel)))),
  };
}

function isUp({ backend }: ProxyContext, slot: number): boolean {
  return backend.ownerOf(slot)?.downSince === 0;
}

function subscribersAreInPlace(proxy: ProxyContext, slot: number): boolean {
  return isUp(proxy, slot) && handoversOf(proxy).settlingMs(slot) === 0;
}

async function waitForSubscribers(proxy: ProxyContext, slot: number): Promise<void> {
  if (!isUp(proxy, slot)) {
    // The router would send it the moment that the shard is back, ahead of every subscriber.
    orThrow(await proxy.backend.persist(slot, async () => OK));
    await Bun.sleep(LAST_RETRY_MS + SETTLE_MS);
  }
  const settlingMs = handoversOf(proxy).settlingMs(slot);
  if (settlingMs > 0) await Bun.sleep(settlingMs);
}

/** To the channel's owner, which is the one node that has all its subscribers. */
export function publishing(kind: Kind, note: string): Policy {
  return {
    class: "exact",
    note,
    access: Access.write,
    waitsFor: ({ proxy, session, args }) => arrivalsOf(proxy).beforePublishing(session.connection, args[1]),
    plan: (invocation) => {
      const { session, proxy } = invocation;
      // A message often announces the writes before it, and those may be on their way to another shard.
      if (session.pendingWrites > 0 && proxy.facts.cluster) return null;
      const plan = planOf(kind, invocation);
      return subscribersAreInPlace(proxy, plan.parts[0].slot) ? plan : null;
    },
    run: async (invocation) => {
      const plan = planOf(kind, invocation);
      await waitForSubscribers(invocation.proxy, plan.parts[0].slot);
      return new Promise<Reply>((resolve) => sendPlan(invocation, plan, resolve));
    },
    planInTransaction: (invocation) => planOf(kind, invocation),
  };
}
