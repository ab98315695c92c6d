// The stage at which a plain request waits while a gate is closed on its keys.
import { Reply } from "../resp/reply.ts";
import type { Invocation } from "../session/invocation.ts";
import { Alone, type Decide, type Decision, Deferral, type Stage } from "../session/policy.ts";
import type { Session } from "../session/session.ts";
import { passing } from "./atomically.ts";
import { claimsOf } from "./claims-of.ts";
import type { Claims } from "./protocol/claims.ts";
import { AtomicStart } from "./splits.ts";

/** The clients whose next command has waited too long, each with the error for it. */
const overdue = new WeakMap<Session, Reply>();

/** A quick test, for a worker that knows of a gate. */
function mayBeHeld({ footprint, proxy, command }: Invocation): boolean {
  return footprint.slot < 0 || command.policy.reach !== undefined || proxy.gates.table.mayHoldBack(footprint.slot);
}

/** Null unless a gate holds them back. */
function heldClaims(invocation: Invocation): Claims | null {
  const { gates } = invocation.proxy;
  if (gates.count === 0 || !mayBeHeld(invocation)) return null;
  const claims = claimsOf(invocation);
  return gates.holdsBack(claims) ? claims : null;
}

function passingIfAlone({ command, inTransaction }: Invocation, decision: Decision): Decision {
  if (!(decision instanceof Alone) || command.policy.ownGates || inTransaction) return decision;
  return new Alone((invocation) => passing(invocation, () => decision.run(invocation)));
}

/** Whether the client's next command, on these keys, could go to the nodes now. */
export function isFreeToSend(session: Session, claims: () => Claims): boolean {
  const { gates } = session.proxy;
  if (mustKeepOrder(session)) return false;
  return gates.count === 0 || !gates.holdsBack(claims());
}

function decideWithCare(invocation: Invocation, next: Decide): Decision {
  const { session, proxy } = invocation;
  const { gates } = proxy;
  if (invocation.inTransaction) return next(invocation);
  // No cache answers these, so they are decided first, and most need not have their keys looked up.
  const early =
    invocation.spansSlots && (invocation.command.writes || !proxy.settings.query_cache_enabled)
      ? next(invocation)
      : null;
  if (early instanceof AtomicStart) return early;
  const held = heldClaims(invocation);
  const failure = overdue.get(session);
  if (overdue.delete(session) && held !== null) return failure as Reply;
  const { gated } = session.order;
  const mustWait = held !== null || mustKeepOrder(session);
  // The query cache answers no invocation that is kept.
  const decision = early ?? next(mustWait ? invocation.keep() : invocation);
  const goesOn =
    decision instanceof Reply ||
    decision instanceof Deferral ||
    decision instanceof Alone ||
    decision instanceof AtomicStart;
  if (!mustWait || goesOn) return passingIfAlone(invocation, decision);
  if (gated !== null) return new Deferral(gated.ended.promise);
  if (held === null) return new Deferral(gates.orderedReads.ended() as Promise<void>);
  return new Deferral(gates.turn(held).then((late) => late !== null && overdue.set(session, late)));
}

function mustKeepOrder({ order, proxy, lane }: Session): boolean {
  return order.gated !== null || proxy.gates.orderedReads.excludes(lane);
}

/** Whatever its next command is. */
export function mayMeetAnyGate(session: Session): boolean {
  return session.proxy.gates.count !== 0 || mustKeepOrder(session);
}

export function mayMeetGate(invocation: Invocation): boolean {
  return mustKeepOrder(invocation.session) || (invocation.proxy.gates.count !== 0 && mayBeHeld(invocation));
}

export const passingGates: Stage = {
  restsFor: () => true,
  decider({ name, spec, policy }, next) {
    // A message may tell of its client's earlier writes.
    if (spec.keys.length === 0 && policy.reach === undefined && !name.endsWith("publish")) return next;
    return (invocation) =>
      mayMeetGate(invocation) ? decideWithCare(invocation, next) : passingIfAlone(invocation, next(invocation));
  },
};
