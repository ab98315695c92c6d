// Invalidation messages, to the tracking client itself or to the one that it redirects to, on any worker.

import { array, encoded, nil } from "../resp/replies.ts";
import { Reply } from "../resp/reply.ts";
import type { Invocation } from "../session/invocation.ts";
import type { ProxyContext } from "../session/proxy-context.ts";
import type { Session } from "../session/session.ts";
import { Topic } from "../threads/topic.ts";

const CHANNEL = "__redis__:invalidate";
/** A push, up to its keys. */
const INVALIDATE = encoded(">2\r\n$10\r\ninvalidate\r\n");

/** Without `names` it only asks whether the client is there. */
type Redirected = { id: number; names?: string[] | null };
const redirected = new Topic<Redirected, boolean>("redirected invalidation");

function isSubscriber({ features }: Session): boolean {
  return features.some((feature) => feature.listens && feature.describe?.().flags?.includes("P"));
}

/** RESP2 has no pushes, so there only a subscriber that is a redirect's target can be told. */
export function tell(session: Session, names: string[] | null, asTarget = false): void {
  const { protocol, connection } = session;
  const keys = names === null ? nil(protocol) : array(names);
  if (protocol === 3) connection.pushInOrder(Reply.joined(INVALIDATE, [keys]));
  else if (asTarget && isSubscriber(session)) connection.pushInOrder(array(["message", CHANNEL, keys]));
}

/** Resolves with whether a client has that id. */
export async function reach(proxy: ProxyContext, id: number, names?: string[] | null): Promise<boolean> {
  // By way of the main thread, a message would fall behind the replies to many later commands.
  if (reachHere(proxy, { id, names })) return true;
  return proxy.settings.workers > 1 && (await redirected.askWorkers({ id, names })).includes(true);
}

function reachHere({ sessions }: ProxyContext, { id, names }: Redirected): boolean {
  const target = sessions.get(id);
  // After QUIT it is gone, whether or not its peer has closed.
  if (target?.connection.lingeringSince !== 0) return false;
  if (names !== undefined) tell(target, names, true);
  return true;
}

export function serveRedirects(proxy: ProxyContext): void {
  redirected.serve((message) => reachHere(proxy, message));
}

/** Gets the client's own names for keys that changed, or null when any may have. */
export type Invalidate = (names: string[] | null) => void;

/** How one client comes to hear of changes. */
export interface ChangeListener {
  /** Asked about each change, by stored name. One for which it gives true is not reported. */
  withholds: ((stored: string) => boolean) | null;
  /** Call before a read. Resolves once no later change to its keys can be missed, or with the reason why one could. */
  arm(read: Invocation): Promise<Reply | undefined>;
  /** Whether `arm` has nothing to wait for. If so it need not be called. */
  armsAtOnce?(read: Invocation): boolean;
  /** Whether the client would hear of a change to one of the command's keys. */
  covers(write: Invocation): boolean;
  /** Resolves once the changes made so far to the command's keys have been reported. */
  catchUp(write: Invocation): Promise<unknown>;
  /** Tells the client that any key may have changed. */
  invalidateAll(): void;
  close(): void;
}
