// MSET, DEL and UNLINK across slots. Each key becomes a command of its own, written from the request's bytes.
import { NO_BYTES } from "../resp/frame.ts";
import { integer, OK } from "../resp/replies.ts";
import type { Reply } from "../resp/reply.ts";
import type { Command } from "../session/command.ts";
import type { Invocation } from "../session/invocation.ts";
import { appendPrefixed, type Request } from "../session/request.ts";
import type { Session } from "../session/session.ts";
import { isBlind } from "./atomically.ts";
import type { WriteJob } from "./batches.ts";
import { Blinds, LONGEST_BLIND } from "./protocol/blinds.ts";
import { type Claims, claimOf } from "./protocol/claims.ts";
import type { Step } from "./protocol/units.ts";

const ONE = 0x31;

/** The commands of a batch's blind writes, each with the claim on its key. */
class Sheet extends Blinds {
  readonly claims: number[] = [];
}

/** Batches resemble each other, and a sheet that grows is copied. */
let lastSheetBytes = 0;
let last = { command: null as Command | null, head: NO_BYTES };

function headOf(command: Command): Buffer {
  if (last.command !== command)
    last = {
      command,
      head: Buffer.from(`*${1 + command.keyStep}\r\n$${command.title.length}\r\n${command.title}\r\n`),
    };
  return last.head;
}

export function isBlindWrite({ command, frame, names }: Invocation): boolean {
  if (!isBlind(command) || names.backendDatabase !== 0) return false;
  const { offsets, count } = frame;
  if (frame.end - frame.start <= LONGEST_BLIND) return true;
  for (let at = 1; at < count; at += command.keyStep)
    if (offsets[2 * (at + command.keyStep) - 1] - offsets[2 * at] > LONGEST_BLIND) return false;
  return true;
}

export class BlindWrite implements WriteJob {
  // Set in the constructor alone, so that the engine stores them in one piece.
  declare readonly session: Session;
  declare readonly bytes: number;
  declare readonly needsMemory: boolean;
  declare readonly blinds: Sheet;
  /** Its commands there. */
  declare readonly from: number;
  declare readonly to: number;
  declare private readonly request: Request;
  declare private madeSteps: Step[] | null;

  /** It goes on the sheet of the batch's latest job, if that has one. */
  constructor(invocation: Invocation, request: Request, latest: WriteJob | undefined) {
    const { command, frame, footprint, names } = invocation;
    const { bytes, offsets } = frame;
    const sheet =
      latest instanceof BlindWrite ? latest.blinds : new Sheet(Math.max(4 * (frame.end - frame.start), lastSheetBytes));
    const head = headOf(command);
    const step = 2 * command.keyStep;
    this.session = invocation.session;
    this.bytes = frame.end - frame.start;
    this.needsMemory = command.keyStep > 1;
    this.blinds = sheet;
    this.from = sheet.slots.length;
    this.to = this.from + footprint.count;
    this.request = request;
    this.madeSteps = null;
    for (let key = 0, at = 2; key < footprint.count; key++, at += step) {
      const prefix = footprint.prefix === null ? null : names.prefixOfBytes(bytes, offsets[at], offsets[at + 1]);
      const end = offsets[at + step - 1] + 2;
      sheet.sink.append(head, 0, head.length);
      if (prefix === null) sheet.sink.append(bytes, offsets[at - 1] + 2, end);
      else appendPrefixed(sheet.sink, prefix, bytes, offsets[at], offsets[at + 1], end);
      sheet.add(footprint.slots[key]);
      sheet.claims.push(claimOf(invocation.hashOfKey(key), true));
    }
    lastSheetBytes = sheet.sink.size + this.bytes;
  }

  /** For a commit that has other jobs too, or only a part of the sheet. */
  get steps(): Step[] {
    const { blinds, from } = this;
    this.madeSteps ??= blinds.slots
      .slice(from, this.to)
      .map((slot, at) => ({ slot, database: 0, command: blinds.commandAt(from + at), kind: "blind", reply: null }));
    return this.madeSteps;
  }

  get answered(): boolean {
    for (let at = this.from; at < this.to; at++) if (this.replyAt(at) === null) return false;
    return true;
  }

  claim(claims: Claims): void {
    const { blinds } = this;
    for (let at = this.from; at < this.to; at++) claims.add(blinds.slots[at], blinds.claims[at]);
  }

  fail(reply: Reply): void {
    this.request.onReply(reply);
  }

  succeed(): void {
    let deleted = 0;
    for (let at = this.from; at < this.to; at++) {
      const reply = this.replyAt(at) as Reply;
      if (reply.isError) return this.request.onReply(reply);
      if (reply.bytes[reply.start + 1] === ONE) deleted++;
    }
    this.request.onReply(this.needsMemory ? OK : integer(deleted));
  }

  private replyAt(at: number): Reply | null {
    return this.blinds.replies[at] ?? this.madeSteps?.[at - this.from].reply ?? null;
  }
}
