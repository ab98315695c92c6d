// The usual transaction: each command goes to its slot as it came, and its reply comes back unread. It needs no steps.

import { passing } from "../atomic/atomically.ts";
import { batchesOf, type WriteJob } from "../atomic/batches.ts";
import { Claims } from "../atomic/protocol/claims.ts";
import type { Step } from "../atomic/protocol/units.ts";
import { Block, type BlockResult, GUARDED, MULTI_KEY, NO_SLOT, REPEATABLE } from "../backend/call.ts";
import { MARKER } from "../keyspace/stored-names.ts";
import { array } from "../resp/replies.ts";
import type { Reply } from "../resp/reply.ts";
import type { Invocation } from "../session/invocation.ts";
import { wholeFailure } from "./across-slots.ts";
import { failureOfBlock } from "./blocks.ts";
import { withoutStoredNames } from "./execution.ts";
import { isLong, mapInSlices } from "./pace.ts";
import { PlainCommand } from "./plain-command.ts";
import { guardOf } from "./slot-block.ts";
import type { Transaction } from "./transaction.ts";
import type { Watch } from "./watch.ts";
import { addWatched } from "./watched-batches.ts";

type Answer = (reply: Reply) => void;

const stepOf = (command: PlainCommand): Step => command.step();

/** An error may quote a key. */
function withUserNames(reply: Reply): Reply {
  return reply.raw.includes(MARKER) ? array(reply.elements().map(withoutStoredNames)) : reply;
}

function replyOf(result: BlockResult, hasPrefixes: boolean): Reply {
  return result.reply.isError ? failureOfBlock(result) : hasPrefixes ? withUserNames(result.reply) : result.reply;
}

export class PlainTransaction {
  private constructor(
    readonly commands: PlainCommand[],
    /** NO_SLOT when it spans slots. */
    readonly slot: number,
    readonly hasPrefixes: boolean,
  ) {}

  /** Null unless there are commands, all are plain, and neither the record nor the backend's rights have a say. */
  static of(
    { proxy: { record, facts }, database }: Invocation,
    { queued, isPlain }: Transaction,
  ): PlainTransaction | null {
    if (!isPlain || queued.length === 0 || record.state.conflict !== null) return null;
    let slot = (queued[0] as PlainCommand).slot;
    let hasPrefixes = false;
    for (const each of queued) {
      // Its user may have lost the right to it since.
      if (!(each instanceof PlainCommand)) return null;
      if (each.command.writes && record.writable[database] === 0) return null;
      if (facts.missingRights.size > 0 && facts.missingRights.has(each.command.name)) return null;
      if (each.slot !== slot) slot = NO_SLOT;
      hasPrefixes ||= each.stored !== each.own;
    }
    return new PlainTransaction(queued as PlainCommand[], slot, hasPrefixes);
  }

  claim(claims: Claims): Claims {
    for (const each of this.commands) each.claim(claims);
    return claims;
  }

  /** Behind the barrier. Null, with nothing done, if its watch or the mode asks for steps. */
  runAlone(exec: Invocation, watch: Watch | undefined): Promise<Reply> | null {
    const start = (): Promise<Reply> => new Promise((answer) => this.start(exec, answer));
    const { cross_slot_transactions: mode } = exec.proxy.settings;
    if (watch === undefined) {
      if (this.slot !== NO_SLOT) return passing(exec, start, this.claim(new Claims()));
      if (mode !== "atomic") return null;
      return mapInSlices(this.commands, stepOf).then(
        (steps) => new Promise((answer) => this.#joinBatch(exec, steps, answer)),
      );
    }
    if (watch.refusal !== null || isLong(this.commands)) return null;
    if (this.slot === NO_SLOT || watch.slots.some((slot) => slot !== this.slot))
      return mode === "refuse" ? null : new Promise((answer) => this.#joinWatched(exec, watch, answer));
    if (watch.backendDatabase !== exec.names.backendDatabase) return null;
    const checks = watch.checksBeside(this.commands.map(({ invocation }) => invocation));
    const frames = [...checks, ...this.commands.map(({ stored }) => stored)];
    const transact = async (): Promise<Reply> =>
      replyOf(await watch.transact(frames, exec.protocol, checks.length), this.hasPrefixes);
    return passing(exec, transact, this.claim(watch.claims()));
  }

  /** Sends it before this returns: as a block on the shared link, or into a batch. */
  start(exec: Invocation, answer: Answer): void {
    if (this.slot === NO_SLOT) this.#joinBatch(exec, this.commands.map(stepOf), answer);
    else sendBlock(exec, this, answer);
  }

  #joinBatch(exec: Invocation, steps: Step[], answer: Answer): void {
    batchesOf(exec.proxy).writes[exec.protocol].add(this.#jobOf(exec, steps, answer));
  }

  #joinWatched(exec: Invocation, watch: Watch, answer: Answer): void {
    const { commands } = this;
    const writes = commands.flatMap(({ command, invocation }) => (command.writes ? invocation.keys : []));
    const claim = (claims: Claims): Claims => this.claim(claims.addAll(watch.claims()));
    const job = { ...this.#jobOf(exec, commands.map(stepOf), answer), claim, watch, abort: answer };
    addWatched(
      exec.proxy,
      job,
      writes.map(({ stored }) => stored),
    );
  }

  #jobOf({ session }: Invocation, steps: Step[], answer: Answer): WriteJob {
    let bytes = 0;
    let needsMemory = false;
    for (const { command, stored } of this.commands) {
      bytes += stored.length;
      needsMemory ||= command.has("denyoom");
    }
    const replyAt = ({ reply }: Step): Reply => withoutStoredNames(reply as Reply);
    return {
      session,
      steps,
      bytes,
      needsMemory,
      claim: (claims) => this.claim(claims),
      fail: (reply) => answer(wholeFailure(reply)),
      succeed() {
        if (isLong(steps)) void mapInSlices(steps, replyAt).then((replies) => answer(array(replies)));
        else answer(array(steps.map(replyAt)));
      },
    };
  }
}

function sendBlock(exec: Invocation, { commands, slot, hasPrefixes }: PlainTransaction, answer: Answer): void {
  const { session, proxy } = exec;
  const isGuarded = proxy.facts.cluster && !session.order.admits(slot, MULTI_KEY);
  const frames = isGuarded ? [guardOf(slot)] : [];
  let flags = REPEATABLE;
  for (const { command, stored } of commands) {
    frames.push(stored);
    flags &= command.callFlags;
  }
  const options = exec.callOptions(isGuarded ? flags | GUARDED : flags);
  session.send(new Block(slot, frames, options, (result) => answer(replyOf(result, hasPrefixes)), Number(isGuarded)));
}
