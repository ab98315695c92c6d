import { countFailure } from "../admin/command-stats.ts";
import type { LogFeed } from "../admin/slowlog/feed.ts";
import { NO_SLOT } from "../backend/call.ts";
import { MARKER, withoutPrefixes } from "../keyspace/stored-names.ts";
import { Count, type Counters } from "../metrics/counters.ts";
import { log, throttled } from "../metrics/log.ts";
import type { Chunk } from "../resp/chunk.ts";
import { Frame } from "../resp/frame.ts";
import { BY_REFERENCE, Outbox, type Writable } from "../resp/outbox.ts";
import { error } from "../resp/replies.ts";
import { Reply } from "../resp/reply.ts";
import { ANONYMOUS_LIMITS, ProtocolError, type RequestLimits, RequestReader } from "../resp/request-reader.ts";
import { turnMicros } from "../resp/turn.ts";
import type { ProxyContext } from "../session/proxy-context.ts";
import { BARRIER, OWNS_REPLY, Request, SILENT, WRITES } from "../session/request.ts";
import { type Connection, Session } from "../session/session.ts";
import type { Socket, SocketOwner } from "../sockets/socket.ts";
import { dispatch, type RequestQueue } from "./dispatch.ts";
import { InFlight } from "./in-flight.ts";
import { LookAhead } from "./look-ahead.ts";

const MINUS = 0x2d;
const MB = 1024 * 1024;
/** With more than this unwritten, no further command starts. */
const OUTPUT_HIGH_WATER = MB;
/** With more than this unread while the backend is behind, the socket is paused. */
const INPUT_HIGH_WATER = MB;
/** No output limit can be set lower. */
const SMALLEST_LIMIT = 1024;
/** So short that the window of requests bounds what such replies hold. */
const SHORT_REPLY = 16;
/** A request that is not a command: a push in the queue, or a protocol error. */
const NOT_A_COMMAND = -1;

/** Why dispatch has stopped, although there may be input. */
const Stall = { none: 0, untilEmpty: 1, window: 2, output: 3, deferred: 4 } as const;
type Stall = (typeof Stall)[keyof typeof Stall];

const NOWHERE: Writable = { write: (_bytes, _offset, length) => length };

export interface Arrival {
  address: string;
  localAddress: string;
  /** Sends the socket's events to `owner` from now on. */
  bind(owner: SocketOwner): Socket;
}

/** Dispatch never nests, so all clients of a worker share one frame. */
const frame = new Frame();

/** One connection: when its next command may start, and when it ends. */
export class Client implements Connection, RequestQueue, SocketOwner {
  readonly session: Session;
  readonly address: string;
  readonly localAddress: string;
  /** Set by traffic, and cleared by the sweep that looks for idle clients. */
  active = false;
  lingeringSince = 0;
  bytesWritten = 0;
  commandsAnswered = 0;
  readonly #socket: Socket;
  readonly #limits: RequestLimits;
  readonly #counters: Counters;
  readonly #logFeed: LogFeed;
  readonly #reader = new RequestReader();
  readonly #outbox = new Outbox(this);
  readonly #inFlight: InFlight;
  #stall: Stall = Stall.none;
  /** For a subscriber, from when a command of its has to wait until none does. */
  #lookAhead: LookAhead | null = null;
  #paused = false;
  /** No more input will be taken: the peer sent FIN, or the proxy is closing the connection. */
  #inputClosed = false;
  #peerClosed = false;

  constructor(proxy: ProxyContext, id: number, { address, localAddress, bind }: Arrival, limits: RequestLimits) {
    this.address = address;
    this.localAddress = localAddress;
    this.#socket = bind(this);
    this.#limits = limits;
    this.#inFlight = new InFlight(this.#outbox, proxy.settings.max_client_requests);
    this.#counters = proxy.counters;
    this.#logFeed = proxy.logFeed;
    this.session = new Session(proxy, id, this);
    this.#outbox.attach(this.#socket);
  }

  get idle(): boolean {
    return this.#inFlight.first === null;
  }

  get hasHungUp(): boolean {
    return this.#peerClosed;
  }

  get inputSize(): number {
    return this.#reader.size + this.#inFlight.requestBytes;
  }

  get outputSize(): number {
    return this.#outbox.size + this.#inFlight.parkedBytes;
  }

  get commandEnd(): number {
    return this.#reader.frameEnd;
  }

  get inputEnd(): number {
    return this.#reader.received;
  }

  onData(chunk: Chunk, start: number, end: number): void {
    if (this.#inputClosed) return;
    this.active = true;
    this.#counters.add(Count.input_bytes_total, end - start);
    this.#reader.push(chunk, start, end);
    this.#lookAhead?.onData(chunk, start, end);
    this.#inFlight.endPipeline();
    if (this.#stall === Stall.none) this.#pump();
    else this.#onInputWaiting();
    if (this.#reader.size === 0) return;
    this.#reader.keepRest();
    if (this.#reader.size > this.session.proxy.settings.max_client_input) this.evict("max_client_input");
  }

  onDrain(): void {
    if (this.#outbox.congested) this.#outbox.flush();
  }

  onPeerClosed(): void {
    this.#peerClosed = true;
    // As in Redis, a client that hangs up while it is blocked has left, and must be given nothing.
    if (this.session.blocker !== null || this.lingeringSince !== 0) this.#flushAndClose();
    else this.drain();
  }

  /** A client may hang up without reading. Redis would have run what it sent, so that still runs. */
  onSocketClosed(): void {
    // Behind replies that it never took, there may be far more to fetch for nobody.
    if (this.#reader.size === 0 || this.#stall === Stall.output) return this.close();
    this.#outbox.attach(NOWHERE);
    this.onPeerClosed();
  }

  onError(thrown: unknown): void {
    log.error({ err: thrown }, "closed a client after an error in the proxy");
    this.close();
  }

  onWritten(count: number): void {
    this.active = true;
    this.bytesWritten += count;
    this.#counters.add(Count.output_bytes_total, count);
    if (this.#stall === Stall.output && this.#outbox.size < OUTPUT_HIGH_WATER) this.#resume();
    else if (this.#inputClosed) this.#closeLaterIfDone();
  }

  onBlocked(): void {
    this.#outbox.expectMore(false);
    this.#inFlight.passPushes();
    if (this.#peerClosed) this.#flushAndClose();
    else if (this.#inputClosed) queueMicrotask(() => this.session.blocker?.unblock("timeout"));
    else this.#regulate();
  }

  #pump(): void {
    const reader = this.#reader;
    const { session } = this;
    this.#lookAhead?.onServed(reader.position);
    const { ended } = session.proxy.pause;
    if (ended !== null && this.#stall === Stall.none) this.waitFor(ended);
    while (this.#stall === Stall.none) {
      if (this.#inFlight.full) this.#stall = Stall.window;
      else if (this.#outbox.size > OUTPUT_HIGH_WATER) this.#stall = Stall.output;
      else if (!this.#peek(session.login === null ? ANONYMOUS_LIMITS : this.#limits)) break;
      else if (dispatch(this, frame)) reader.consume();
      else if (this.#stall === Stall.none) this.#awaitEmptyQueue();
    }
    this.#inFlight.continues = this.#stall !== Stall.none && this.#stall !== Stall.output && reader.size > 0;
    if (this.idle && !this.#inFlight.continues) this.#outbox.expectMore(false);
    if (this.#stall !== Stall.none) this.#onInputWaiting();
    else if (this.#paused || this.#lookAhead !== null) this.#onInputServed();
    if (this.#inputClosed) this.#closeIfDone();
  }

  #onInputWaiting(): void {
    this.#regulate();
    if (this.#reader.size === 0 || !this.session.listens) return;
    this.#lookAhead ??= new LookAhead(this.session.proxy, this.#reader, this.#limits);
  }

  #onInputServed(): void {
    this.#regulate();
    this.#lookAhead?.close();
    this.#lookAhead = null;
  }

  #awaitEmptyQueue(): void {
    const { order } = this.session;
    if (!this.idle) this.#stall = Stall.untilEmpty;
    // A batch may answer a command just before it lets go of the client. To try again at once would never end.
    else if (order.gated !== null) this.waitFor(order.gated.ended.promise);
    else order.onQueueEmpty();
  }

  #peek(limits: RequestLimits): boolean {
    try {
      return this.#reader.peek(frame, limits);
    } catch (thrown) {
      if (!(thrown instanceof ProtocolError)) throw thrown;
      this.#append(error(`ERR Protocol error: ${thrown.message}`));
      this.finish();
      return false;
    }
  }

  /** A client that is not reading, or is blocked, is never paused: it may write all before it reads, or hang up. */
  #regulate(): void {
    const backendBehind = this.#stall !== Stall.none && this.#outbox.size <= OUTPUT_HIGH_WATER;
    const pause = backendBehind && this.session.blocker === null && this.#reader.size > INPUT_HIGH_WATER;
    if (pause === this.#paused || this.session.closed) return;
    this.#paused = pause;
    if (pause) this.#socket.pause();
    else this.#socket.resume();
  }

  /** Later, because the caller may be inside another client's dispatch. */
  #resume(): void {
    this.#stall = Stall.deferred;
    queueMicrotask(() => {
      this.#stall = Stall.none;
      this.#pump();
    });
  }

  waitFor(until: Promise<unknown>): void {
    this.#stall = Stall.deferred;
    until.finally(() => this.#resume());
  }

  begin({ start, end }: Frame, commandId: number, slot: number, flags: number): Request {
    const { session } = this;
    const request = Request.pooled(
      session,
      commandId,
      slot,
      session.takeReplyMode() ? flags : flags | SILENT,
      start,
      end,
    );
    this.#inFlight.add(request);
    request.startedAt = turnMicros();
    session.lastCommandId = commandId;
    if ((flags & WRITES) !== 0) session.order.onWriteStarted(slot);
    if ((flags & BARRIER) !== 0) this.#stall = Stall.untilEmpty;
    return request;
  }

  answerNow(frame: Frame, commandId: number, reply: Reply): void {
    const { session } = this;
    const needsNoRequest = (this.idle || (reply.size <= SHORT_REPLY && reply.chunk === null)) && !reply.isError;
    const isLogged = this.#logFeed.mayWant(0, frame.end - frame.start + reply.size);
    if (needsNoRequest && !isLogged && session.replyMode === "on" && !session.closed) {
      session.lastCommandId = commandId;
      this.commandsAnswered++;
      this.#counters.countAnswer(commandId, 0);
      this.#inFlight.addAnswered(reply);
      return this.#checkReplies();
    }
    const request = this.begin(frame, commandId, NO_SLOT, OWNS_REPLY);
    request.bytes = frame.bytes;
    this.answer(request, reply);
  }

  answer(request: Request, given: Reply): void {
    const reply = given.bytes[given.start] === MINUS ? this.#noteError(request, given) : given;
    if ((request.flags & WRITES) !== 0) this.session.order.onWriteAnswered(request.slot);
    if (request.onAnswer !== null) request.onAnswer(request, reply);
    if (request.commandId !== NOT_A_COMMAND) {
      const micros = (turnMicros() - request.startedAt) >>> 0;
      this.commandsAnswered++;
      this.#counters.countAnswer(request.commandId, micros);
      if (this.#logFeed.mayWant(micros, request.end - request.start + reply.size))
        this.#logFeed.offer(request, reply, micros);
    }
    if (this.session.closed) return;
    if (this.#inFlight.answer(request, reply)) this.#afterDelivery();
    this.#checkReplies();
  }

  #checkReplies(): void {
    if (this.outputSize <= SMALLEST_LIMIT) return;
    const limit = this.session.proxy.settings.max_client_output;
    // Replies that only wait for company must not bring it to its limit.
    if (2 * this.outputSize > limit) this.#outbox.expectMore(false);
    this.#checkOutput(limit, "max_client_output");
  }

  writesAnswered(): Promise<unknown> {
    return this.#inFlight.writesAnswered();
  }

  unmute(): void {
    if (this.#inFlight.first !== null) this.#inFlight.first.flags &= ~SILENT;
  }

  #afterDelivery(): void {
    if (this.idle) {
      this.session.order.onQueueEmpty();
      if (this.#stall === Stall.untilEmpty) this.#resume();
      else if (this.#inputClosed) this.#closeLaterIfDone();
    }
    if (this.#stall === Stall.window && this.#inFlight.reopen(this.session.proxy.settings.max_client_requests))
      this.#resume();
  }

  #noteError(request: Request, reply: Reply): Reply {
    // A long request is written from where it was read, and only a failure can answer it before that is done.
    if (request.end - request.start >= BY_REFERENCE) request.chunk = null;
    const { text } = reply;
    if (request.commandId !== NOT_A_COMMAND) countFailure(this.session.proxy, request.commandId, reply);
    this.#counters.countError(text);
    return text.includes(MARKER) ? error(withoutPrefixes(text)) : reply;
  }

  /** Takes a place in the queue for something that answers no command. */
  #append(message: Reply): void {
    const request = Request.pooled(this.session, NOT_A_COMMAND, NO_SLOT, 0, 0, 0);
    this.#inFlight.add(request);
    this.answer(request, message);
  }

  push(message: Reply): void {
    if (this.session.closed || this.lingeringSince !== 0) return;
    this.#outbox.expectMore(false);
    this.#outbox.appendReply(message);
    this.#checkOutput(this.session.proxy.settings.max_subscriber_output, "max_subscriber_output");
  }

  pushInOrder(message: Reply): void {
    if (this.idle || this.session.blocker !== null) return this.push(message);
    this.#append(Reply.of(message.copy()));
    if (this.session.listens)
      this.#checkOutput(this.session.proxy.settings.max_subscriber_output, "max_subscriber_output");
  }

  #checkOutput(limit: number, parameter: string): void {
    if (this.outputSize > limit) this.evict(parameter);
  }

  evict(parameter: string): void {
    if (this.session.closed) return;
    this.#counters.add(Count.evicted_clients_total);
    const { address: client, inputSize, outputSize } = this;
    if (!throttled(`evict ${parameter}`, 1000))
      log.warn({ client, inputSize, outputSize }, `closed a client at ${parameter}`);
    this.close();
  }

  /** Serves the commands that have arrived, and then closes. */
  drain(): void {
    this.#inputClosed = true;
    if (!this.#peerClosed) this.session.blocker?.unblock("timeout");
    this.#closeIfDone();
  }

  finish(): void {
    this.#reader.clear();
    this.#inputClosed = true;
    this.#closeLaterIfDone();
  }

  /** Between two commands of a pipeline, a client with its replies off looks done, and the rest would be dropped. */
  #closeLaterIfDone(): void {
    queueMicrotask(() => this.#closeIfDone());
  }

  #closeIfDone(): void {
    if (!this.idle || this.#stall !== Stall.none || this.#outbox.size > 0 || this.session.closed) return;
    if (this.#peerClosed) return this.close();
    if (this.lingeringSince !== 0) return;
    // A full close while the peer still sends would destroy the replies that it has not read yet.
    this.lingeringSince = Date.now();
    this.session.dropFeatures();
    this.#socket.shutdown();
  }

  /** It may still read the replies from before the command that blocks. */
  #flushAndClose(): void {
    this.#outbox.flush();
    this.close();
  }

  close(): void {
    const { session } = this;
    if (session.closed) return;
    session.closed = true;
    session.proxy.sessions.delete(session.id);
    this.#counters.add(Count.connected_clients, -1);
    this.#inputClosed = true;
    this.#reader.clear();
    this.#lookAhead?.close();
    this.#outbox.close();
    this.#inFlight.abandon();
    session.dropFeatures();
    this.#socket.close();
  }
}
