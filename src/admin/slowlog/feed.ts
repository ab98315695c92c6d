// A worker's side of the logs: it notes the commands that were answered late or were large, for the main thread to judge.
import { LOG_NAMES, type LogLimit, type LogName, type NodeLimits } from "../../backend/node-limits.ts";
import type { DatabaseNames } from "../../keyspace/mapping.ts";
import { log } from "../../metrics/log.ts";
import { Frame } from "../../resp/frame.ts";
import type { Reply } from "../../resp/reply.ts";
import { LONGEST_READ, MAX_COUNT } from "../../resp/request-reader.ts";
import { turnMillis } from "../../resp/turn.ts";
import { Command } from "../../session/command.ts";
import type { ProxyContext } from "../../session/proxy-context.ts";
import { BARRIER, type Request } from "../../session/request.ts";
import type { Outline, Session } from "../../session/session.ts";
import { wasCalled } from "../command-stats.ts";
import { redacted } from "../secrets.ts";
import { preciseNow } from "../wall-clock.ts";
import {
  type Candidate,
  cluesToSlow,
  type Entry,
  earliestStart,
  firstArguments,
  type Handover,
  shortArgument,
  updateLogs,
} from "./entry.ts";
import { traceOf } from "./trace.ts";

declare module "../../session/proxy-context.ts" {
  interface ProxyContext {
    readonly logFeed: LogFeed;
  }
}

const GATHERING_MS = 100;
/** While commands keep being late and none turns out slow. Asking the nodes costs as much as a thousand GETs. */
const QUIET_GATHERING_MS = 1000;
/**
 * Of one command, with costs within a factor of 4, in one period. One slow call makes all others on its node late, and an
 * overloaded proxy is late with everything. Those must neither crowd out the slow one nor slow the proxy down.
 */
const MOST_ALIKE = 256;
const PERIOD_MS = 1000;
/** A note keeps its request, so a long one counts once more for each so many bytes. */
const BYTES_OF_A_NOTE = 64 * 1024;
/** For when the main thread is waiting for a node, and takes none. */
const MOST_NOTES = 16_384;
/** With more notes than this the nodes are asked first. Mostly all have only waited, and none needs to be traced. */
const FEW_NOTES = 8;
const ONLY_SLOW = ["slow"] as const;

type Sent = Pick<Frame, "bytes" | "start" | "end"> & Partial<Pick<Frame, "chunk">>;

interface Note extends Omit<Entry, "args"> {
  bytes: Buffer;
  names: DatabaseNames;
  /** Its cost needs no node's word. */
  certain: boolean;
}

/** The candidates for one log. */
class Notes {
  #notes: Note[] = [];
  readonly #counts = new Map<number, number>();
  #periodEnd = 0;

  constructor(public limit: LogLimit) {}

  /** Whether there is room, which it then takes. Where every command is logged, the oldest make room. */
  admits(commandId: number, cost: number, size: number): boolean {
    const { threshold, length } = this.limit;
    if (cost < threshold) return false;
    if (threshold === 0) {
      if (this.#notes.length > 2 * length) this.#notes.splice(0, length + 1);
      return true;
    }
    if (turnMillis() >= this.#periodEnd) {
      this.#counts.clear();
      this.#periodEnd = turnMillis() + PERIOD_MS;
    }
    const kind = 32 * commandId + (Math.clz32(cost) >> 1);
    const count = this.#counts.get(kind) ?? 0;
    if (count < MOST_ALIKE) this.#counts.set(kind, count + Math.ceil(size / BYTES_OF_A_NOTE));
    return count < MOST_ALIKE && this.#notes.length < MOST_NOTES;
  }

  add(note: Note): void {
    this.#notes.push(note);
  }

  get empty(): boolean {
    return this.#notes.length === 0;
  }

  get doubtful(): Note[] {
    return this.#notes.filter(({ certain }) => !certain);
  }

  drop(notes: Set<Note>): void {
    this.#notes = this.#notes.filter((note) => !notes.has(note));
  }

  take(): Note[] {
    return this.#notes.splice(0);
  }
}

function byLog<Value>(make: (name: LogName) => Value): Record<LogName, Value> {
  return Object.fromEntries(LOG_NAMES.map((name) => [name, make(name)])) as Record<LogName, Value>;
}

function candidateOf(proxy: ProxyContext, { bytes, names, certain, ...entry }: Note): Candidate[] {
  const frame = new Frame();
  frame.parse(bytes, 0, bytes.length, MAX_COUNT, MAX_COUNT);
  const command = proxy.catalog.resolve(frame);
  if (!(command instanceof Command) || command.has("skip_slowlog") || command.has("skip_commandlog")) return [];
  const args = firstArguments(frame.count, (at) => shortArgument(frame, at));
  const trace = certain ? null : traceOf(proxy, command, frame, names);
  return [{ ...entry, args: redacted(command.name, args), trace }];
}

export class LogFeed {
  /** Kept within 31 bits, so that the engine compares integers. */
  #leastMicros = 0;
  #leastBytes = 0;
  #gathering = false;
  #quietUntil = 0;
  readonly #notes: Record<LogName, Notes>;

  constructor(limits: NodeLimits["logLimits"]) {
    this.#notes = byLog((name) => new Notes(limits[name]));
    this.adopt(limits);
  }

  adopt(limits: NodeLimits["logLimits"]): void {
    for (const name of LOG_NAMES) this.#notes[name].limit = limits[name];
    this.#leastMicros = Math.min(limits.slow.threshold, MAX_COUNT) | 0;
    this.#leastBytes = Math.min(limits["large-request"].threshold, limits["large-reply"].threshold, MAX_COUNT) | 0;
  }

  /** All that an ordinary request pays. `bytes` are those of the request and its reply together. */
  mayWant(micros: number, bytes: number): boolean {
    return micros >= this.#leastMicros || bytes >= this.#leastBytes;
  }

  /** What runs alone takes several steps, or none on a node, so its time in the proxy is its cost. */
  offer(request: Request, reply: Reply, micros: number): void {
    const { origin, commandId, flags } = request;
    this.#consider(origin, origin.names, commandId, request, reply, micros, (flags & BARRIER) !== 0);
  }

  /** `micros` are those of the whole EXEC. */
  offerQueued(queued: Outline, exec: Request, reply: Reply, micros: number): void {
    const { session, names, command, frame, spansSlots } = queued;
    if (!this.mayWant(micros, frame.end - frame.start + reply.size)) return;
    this.#consider(session, names, command.id, frame, reply, micros, spansSlots && (exec.flags & BARRIER) !== 0);
  }

  handOver(proxy: ProxyContext): Handover {
    return byLog((name) => {
      const notes = this.#notes[name];
      return { length: notes.limit.length, candidates: notes.take().flatMap((note) => candidateOf(proxy, note)) };
    });
  }

  #consider(
    session: Session,
    names: DatabaseNames,
    commandId: number,
    { bytes, chunk, start, end }: Sent,
    reply: Reply,
    micros: number,
    inSteps: boolean,
  ): void {
    if (!wasCalled(reply)) return;
    const { proxy, connection } = session;
    for (const name of proxy.facts.server === "valkey" ? LOG_NAMES : ONLY_SLOW) {
      const notes = this.#notes[name];
      const cost = name === "slow" ? micros : name === "large-reply" ? reply.size : end - start;
      if (!notes.admits(commandId, cost, end - start)) continue;
      const certain = inSteps || name !== "slow" || notes.limit.threshold === 0;
      if (!certain && proxy.facts.missingRights.has("slowlog|get")) continue;
      // A request that came in one read lies in memory that is about to be read into again.
      const copied = end - start <= LONGEST_READ;
      const kept = copied ? Buffer.copyBytesFrom(bytes, start, end - start) : bytes.subarray(start, end);
      if (!copied) chunk?.hold();
      const { address } = connection;
      notes.add({ at: preciseNow(), cost, address, clientName: session.name, bytes: kept, names, certain });
      this.#askForUpdate();
    }
  }

  #askForUpdate(): void {
    if (this.#gathering) return;
    this.#gathering = true;
    setTimeout(
      () => {
        this.#gathering = false;
        this.#update().catch((cause) => log.error({ err: cause }, "cannot update the slow log"));
      },
      turnMillis() < this.#quietUntil ? QUIET_GATHERING_MS : GATHERING_MS,
    );
  }

  async #update(): Promise<void> {
    const { slow } = this.#notes;
    const { doubtful } = slow;
    if (doubtful.length > FEW_NOTES) {
      const clues = await cluesToSlow.askMain(earliestStart(doubtful));
      const cleared = doubtful.filter(({ bytes }) => !clues.some((clue) => bytes.includes(clue, 0, "latin1")));
      slow.drop(new Set(cleared));
      if (cleared.length === doubtful.length) this.#quietUntil = turnMillis() + QUIET_GATHERING_MS;
    }
    // Notes that came meanwhile have asked for an update of their own.
    if (!this.#gathering && LOG_NAMES.some((name) => !this.#notes[name].empty)) await updateLogs.askMain();
  }
}
