// A client whose last pop did not have to wait is likely to find more. Its next BLPOP or BRPOP on one key first goes as
// the command that does not block, on the shared link, and needs a link of its own only if that finds nothing.
import { mayMeetAnyGate } from "../atomic/passing.ts";
import type { Prefix } from "../keyspace/mapping.ts";
import type { Outbox } from "../resp/outbox.ts";
import { array, encoded } from "../resp/replies.ts";
import { Reply } from "../resp/reply.ts";
import { turnMicros } from "../resp/turn.ts";
import { answerAlone } from "../session/execute.ts";
import { Invocation } from "../session/invocation.ts";
import type { Shortcut } from "../session/policy.ts";
import { appendPrefixed, type Carrier, OWNS_REPLY, type Request } from "../session/request.ts";
import { blockingPop, PLAIN_TIMEOUT, type Pop, putBack, servedAtOnce } from "./pops.ts";

const LONGEST_REQUEST = 1024;
const PAIR = encoded("*2\r\n");
/** A node that takes longer has held the pop back, so a client that has hung up by then has not waited for it. */
const PROMPT_MICROS = 100_000;

/** They leave once the sockets that are ready have been read, so that they find what those push. */
const due: FirstTry[] = [];

function sendDue(): void {
  for (const pop of due.splice(0)) pop.leave();
}

class FirstTry implements Shortcut, Carrier {
  declare request: Request;

  /** In the request's bytes the key's header starts at `headerAt`, and the key lies from `keyStart` to `keyEnd`. */
  constructor(
    readonly pop: Pop,
    readonly head: Buffer,
    readonly slot: number,
    readonly prefix: Prefix | null,
    readonly headerAt: number,
    readonly keyStart: number,
    readonly keyEnd: number,
  ) {}

  send(request: Request): void {
    this.request = request;
    if (due.push(this) === 1) queueMicrotask(sendDue);
  }

  leave(): void {
    const { request } = this;
    const session = request.origin;
    if (session.closed || mayMeetAnyGate(session)) return this.#block();
    request.slot = this.slot;
    request.carrier = this;
    session.send(request);
  }

  write({ bytes }: Request, outbox: Outbox): void {
    const { head, prefix, keyEnd } = this;
    outbox.append(head, 0, head.length);
    if (prefix === null) outbox.append(bytes, this.headerAt, keyEnd + 2);
    else appendPrefixed(outbox, prefix, bytes, this.keyStart, keyEnd, keyEnd + 2);
  }

  deliver(request: Request, reply: Reply): void {
    const session = request.origin;
    if (reply.isError) return request.onReply(reply);
    if (reply.isNull) return this.#block();
    if (session.connection.hasHungUp && (turnMicros() - request.startedAt) >>> 0 > PROMPT_MICROS)
      session.connection.close();
    if (session.closed) return this.#putBack(reply);
    request.flags |= OWNS_REPLY;
    request.onReply(Reply.joined(PAIR, [Reply.of(request.bytes, this.headerAt, this.keyEnd + 2), reply]));
  }

  #block(): void {
    answerAlone(Invocation.ofRequest(this.request), this.request, (invocation) => blockingPop(invocation, this.pop));
  }

  #putBack(element: Reply): void {
    answerAlone(Invocation.ofRequest(this.request), this.request, async (invocation) => {
      const popped = array([invocation.keys[0].stored, element]);
      await putBack(invocation, this.pop, popped);
      return popped;
    });
  }
}

export function tryingFirst(name: "LPOP" | "RPOP", pop: Pop): (invocation: Invocation) => Shortcut | null {
  const head = Buffer.from(`*2\r\n$4\r\n${name}\r\n`);
  return ({ session, proxy, frame, footprint }) => {
    const { offsets } = frame;
    if (footprint.count !== 1 || frame.end - frame.start > LONGEST_REQUEST || !servedAtOnce.has(session)) return null;
    if (proxy.facts.missingRights.has(name === "LPOP" ? "lpop" : "rpop") || !PLAIN_TIMEOUT.test(frame.argument(2)))
      return null;
    return new FirstTry(pop, head, footprint.slot, footprint.prefix, offsets[1] + 2, offsets[2], offsets[3]);
  };
}
