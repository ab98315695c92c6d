// A read that the query cache lacks: what it is kept under, and how it is fetched.
import { type CallOptions, CommandCall, REPEATABLE } from "../backend/call.ts";
import type { CachedKey, Query, Waiter } from "../cache/entry.ts";
import { hashBytes } from "../cache/key-hash.ts";
import type { Read } from "../cache/query-cache.ts";
import type { Command } from "../commands/command.ts";
import { Invocation } from "../commands/invocation.ts";
import type { Plan, Policy } from "../commands/policy.ts";
import type { Session } from "../commands/session.ts";
import { encodeCommand, type Frame } from "../resp/frame.ts";

/** The frame's first `keyCount` arguments after the name are its keys. */
export function fillCache(
  session: Session,
  command: Command,
  frame: Frame,
  keyCount: number,
  hash: number,
  waiter: Waiter,
): void {
  const query = queryOf(session, command, frame, keyCount, hash);
  // From the primary, and in no client's name: several may wait for it.
  const options = { protocol: query.protocol, database: query.backendDatabase, flags: REPEATABLE };
  const read =
    keyCount === 1
      ? readWhole(session, frame, query, options)
      : readByPlan(new Invocation(session, command, frame.arguments()), options);
  session.proxy.cache.fill(query, waiter, read);
}

function queryOf(session: Session, command: Command, frame: Frame, keyCount: number, hash: number): Query {
  const { names, database, protocol } = session;
  const { bytes, offsets, start, end } = frame;
  const keys = new Array<CachedKey>(keyCount);
  for (let i = 1; i <= keyCount; i++) {
    const from = offsets[2 * i];
    const to = offsets[2 * i + 1];
    const name = frame.argument(i);
    const prefix = names.prefixOfBytes(bytes, from, to);
    const stored = prefix === null ? name : prefix.text + name;
    keys[i - 1] = { name, stored, slot: names.slotOfBytes(prefix, bytes, from, to), hash: hashBytes(bytes, from, to) };
  }
  const request = Buffer.allocUnsafeSlow(end - start);
  bytes.copy(request, 0, start, end);
  return { hash, commandId: command.id, database, backendDatabase: names.backendDatabase, protocol, request, keys };
}

function readWhole({ proxy }: Session, frame: Frame, query: Query, options: CallOptions): Read {
  const { name, stored, slot } = query.keys[0];
  const bytes = stored === name ? query.request : encodeCommand(frame.arguments().with(1, stored));
  return (onReply) => proxy.backend.router.send(new CommandCall(slot, bytes, options, onReply));
}

function readByPlan(invocation: Invocation, options: CallOptions): Read {
  const { command, proxy } = invocation;
  return async (onReply) => {
    const { parts, merge } = (command.policy as Required<Policy>).plan(invocation) as Plan;
    onReply(await merge(await Promise.all(parts.map(({ slot, args }) => proxy.backend.call(slot, args, options)))));
  };
}
