// The query cache's place in dispatch: which reads it may answer, and which writes it must hear of.
import { NO_SLOT } from "../backend/call.ts";
import { hashBytes, hashKey } from "../cache/key-hash.ts";
import type { Command } from "../commands/command.ts";
import type { Invocation } from "../commands/invocation.ts";
import { Access } from "../commands/policy.ts";
import { FORWARDED, Request } from "../commands/request.ts";
import type { Session } from "../commands/session.ts";
import { splitStoredName } from "../keyspace/stored-names.ts";
import { Count } from "../metrics/counters.ts";
import type { Chunk } from "../resp/chunk.ts";
import type { Frame } from "../resp/frame.ts";
import { BY_REFERENCE } from "../resp/outbox.ts";
import { fillCache } from "./cache-miss.ts";
import type { RequestQueue } from "./request-queue.ts";

const LARGEST_REQUEST = 16 * 1024;
const MOST_KEYS = 128;
const LONGEST_WAIT_MS = 100;

function needsThePrimary(session: Session): boolean {
  return session.watching || session.tracking;
}

/** Counts a read of the frame's first `keyCount` arguments after the name towards the hot keys. */
export function countRead(session: Session, frame: Frame, keyCount: number): void {
  const { hotKeys } = session.proxy;
  for (hotKeys.countdown -= keyCount; hotKeys.countdown <= 0; ) {
    const index = keyCount + hotKeys.countdown;
    hotKeys.sample(session.database, frame.bytes, frame.offsets[2 * index], frame.offsets[2 * index + 1]);
  }
}

/**
 * The shortest way, for a client with nothing in flight that repeats a recent hit. Equal bytes mean a read that was
 * found cacheable before, so the command is not even looked up.
 */
export function repeatHit(queue: RequestQueue, frame: Frame): boolean {
  const { session } = queue;
  const { cache, counters } = session.proxy;
  if (!queue.idle) return false;
  const entry = cache.findAgain(session.database, session.protocol, frame.bytes, frame.start, frame.end);
  if (entry === null || !session.mayShortcut(Access.read) || needsThePrimary(session)) return false;
  const { bytes } = entry.reply as Chunk;
  if (bytes.length >= BY_REFERENCE || cache.throttles) return false;
  countRead(session, frame, entry.query.keys.length);
  counters.add(Count.cache_lookups_total);
  counters.add(Count.cache_hits_total);
  queue.answerWhileIdle(entry.query.commandId, bytes);
  return true;
}

/** Returns what dispatch should, or null when the read must go to the backend as usual. */
export function readThroughCache(
  queue: RequestQueue,
  command: Command,
  frame: Frame,
  keyCount: number,
  slot: number,
): boolean | null {
  const { session } = queue;
  const { cache, hotKeys, settings, counters } = session.proxy;
  const { bytes, offsets, start, end } = frame;
  const { database, protocol } = session;
  if (needsThePrimary(session) || session.mayBeWriting(slot) || end - start > LARGEST_REQUEST || keyCount > MOST_KEYS)
    return null;

  let hash = 0;
  for (let i = 1; i <= keyCount; i++) {
    const keyHash = hashBytes(bytes, offsets[2 * i], offsets[2 * i + 1]);
    if (settings.query_cache_mode === 0 && !hotKeys.has(database, keyHash)) return null;
    hash = Math.imul(hash, 31) ^ keyHash;
  }
  hash = hashBytes(bytes, offsets[2 * keyCount + 1], end, hash ^ ((command.id << 10) | (database << 2) | protocol));

  const found = cache.find(hash, database, protocol, bytes, start, end);
  const delay = found?.reply ? cache.throttle(found.reply.bytes.length) : 0;
  if (delay > 0) {
    queue.waitFor(Bun.sleep(Math.min(delay, LONGEST_WAIT_MS)));
    return false;
  }
  countRead(session, frame, keyCount);
  counters.add(Count.cache_lookups_total);
  if (found !== null) counters.add(Count.cache_hits_total);
  const request = Request.pooled(session, command.id, NO_SLOT, 0, frame);
  queue.enqueue(request);
  if (found?.reply) {
    request.answerFrom(found.reply);
    return true;
  }
  session.readAside(slot);
  if (found !== null) found.waiters?.push(request);
  else fillCache(session, command, frame, keyCount, hash, request);
  return true;
}

/** Must come before the write's reply is delivered, whatever that reply is. */
export function noteForwardedWrite({ origin, flags, bytes, from, to }: Request): void {
  const { cache, settings } = origin.proxy;
  if (settings.query_cache_enabled && (flags & FORWARDED) !== 0) cache.versions.raise(hashBytes(bytes, from, to));
}

/** The same for a command that was interpreted. */
export function noteWrite(invocation: Invocation): void {
  const { command, proxy, written } = invocation;
  const { versions } = proxy.cache;
  if (!proxy.settings.query_cache_enabled || !command.writes) return;
  // The flushes and SWAPDB.
  if (written === "everything" || (command.has("write") && command.spec.keys.length === 0)) return versions.raiseAll();
  for (const { name } of invocation.keys) versions.raise(hashKey(name));
  for (const stored of written ?? []) versions.raise(hashKey(splitStoredName(stored)?.key ?? stored));
}
