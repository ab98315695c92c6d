import type { Outbox } from "../resp/outbox.ts";
import type { Reply } from "../resp/reply.ts";
import { ENDS_PIPELINE, OWNS_REPLY, type Request, SILENT, WRITES } from "../session/request.ts";

/** What the requests in flight may weigh, and what their replies should. */
const MOST_BYTES = 16 * 1024 * 1024;
const FIRST_WINDOW = 64;

/** One client's commands that have started. Their replies reach the outbox in the order in which they came. */
export class InFlight {
  // Set in the constructor alone, so that the engine stores them in one piece.
  declare first: Request | null;
  declare last: Request | null;
  declare count: number;
  declare requestBytes: number;
  /** Of replies that wait for an earlier one. */
  declare parkedBytes: number;
  /** Requests allowed. It follows the size of replies, which cannot be held back once asked for. */
  declare window: number;
  declare largestReply: number;
  /** Requests that came together with the last one wait for their start. */
  declare continues: boolean;
  declare readonly outbox: Outbox;

  constructor(outbox: Outbox, mostRequests: number) {
    this.first = null;
    this.last = null;
    this.count = 0;
    this.requestBytes = 0;
    this.parkedBytes = 0;
    this.window = Math.min(FIRST_WINDOW, mostRequests);
    this.largestReply = 0;
    this.continues = false;
    this.outbox = outbox;
  }

  get full(): boolean {
    return this.count >= this.window || this.requestBytes > MOST_BYTES;
  }

  /** After it was full: once half the window is free, this sizes it anew and returns true. */
  reopen(mostRequests: number): boolean {
    if (this.count * 2 > this.window || this.requestBytes > MOST_BYTES) return false;
    this.endPipeline();
    const fitting = Math.max(2, Math.floor(MOST_BYTES / Math.max(1, this.largestReply)));
    this.window = Math.min(this.window * 2, fitting, mostRequests);
    this.largestReply >>= 1;
    return true;
  }

  /** The replies so far are not to wait for those of later requests. */
  endPipeline(): void {
    if (this.last !== null) this.last.flags |= ENDS_PIPELINE;
  }

  add(request: Request): void {
    if (this.last === null) this.first = request;
    else this.last.nextOfClient = request;
    this.last = request;
    this.count++;
    this.requestBytes += request.end - request.start;
  }

  /** For a reply that is at hand, and needs no request of its own. Only with none in flight may it be borrowed. */
  addAnswered(reply: Reply): void {
    const { last, outbox } = this;
    if (last === null) {
      outbox.expectMore(true);
      return outbox.giveReply(reply);
    }
    if (last.followers === null) last.followers = [reply];
    else last.followers.push(reply);
    this.count++;
    this.parkedBytes += reply.size;
  }

  /** Returns false when the reply must wait for an earlier one. */
  answer(request: Request, reply: Reply): boolean {
    if (reply.size > this.largestReply) this.largestReply = reply.size;
    if (request !== this.first) {
      request.park(reply);
      this.parkedBytes += reply.size;
      return false;
    }
    for (let due = request, answer = reply; ; answer = this.#unpark(due)) {
      this.#deliver(due, answer);
      if (this.first === null) this.last = null;
      if (this.first === null || this.first.parked === null) return true;
      due = this.first;
    }
  }

  /** Behind a blocked command there are only pushes, which must not wait as long as it does. */
  passPushes(): void {
    const blocked = this.first;
    for (let next = blocked?.nextOfClient; blocked && next?.parked; next = blocked.nextOfClient) {
      blocked.nextOfClient = next.nextOfClient;
      if (next === this.last) this.last = blocked;
      this.count--;
      this.outbox.appendReply(this.#unpark(next));
    }
  }

  writesAnswered(): Promise<unknown> {
    const answers: Promise<unknown>[] = [];
    for (let next = this.first; next !== null; next = next.nextOfClient) {
      const request = next;
      const isOpen = (request.flags & WRITES) !== 0 && request.parked === null;
      if (isOpen) answers.push(new Promise<void>((resolve) => request.beforeAnswer(() => resolve())));
    }
    return Promise.all(answers);
  }

  abandon(): void {
    this.first = this.last = null;
  }

  #unpark(request: Request): Reply {
    const reply = request.unpark();
    this.parkedBytes -= reply.size;
    return reply;
  }

  #deliver(request: Request, reply: Reply): void {
    const { outbox } = this;
    this.first = request.nextOfClient;
    this.count--;
    this.requestBytes -= request.end - request.start;
    outbox.expectMore((this.first !== null || this.continues) && (request.flags & ENDS_PIPELINE) === 0);
    if ((request.flags & SILENT) === 0) {
      if ((request.flags & OWNS_REPLY) !== 0) outbox.giveReply(reply);
      else outbox.appendReply(reply);
      if (request.tail !== null) request.tail.writeTo(outbox);
    }
    if (request.followers !== null) this.#deliverFollowers(request.followers);
    request.recycle();
  }

  #deliverFollowers(replies: Reply[]): void {
    this.count -= replies.length;
    for (const reply of replies) {
      this.parkedBytes -= reply.size;
      this.outbox.giveReply(reply);
    }
  }
}
