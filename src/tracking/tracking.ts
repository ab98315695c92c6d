import { afterGates } from "../atomic/atomically.ts";
import { Count } from "../metrics/counters.ts";
import { ErrorReply, push } from "../resp/replies.ts";
import type { Reply } from "../resp/reply.ts";
import { keysReadBy, runsScript } from "../scripting/index.ts";
import type { Command } from "../session/command.ts";
import { Planned, perform, replyFor, sendPlan } from "../session/execute.ts";
import type { Invocation } from "../session/invocation.ts";
import { KeyNeed } from "../session/key-need.ts";
import { isWord } from "../session/key-positions.ts";
import { Alone, type Decide, type Decision, type Plan, Start } from "../session/policy.ts";
import type { Feature, Restore, Session } from "../session/session.ts";
import { Broadcast } from "./broadcast.ts";
import type { ChangeListener } from "./messages.ts";
import { reach, tell } from "./messages.ts";
import type { Options } from "./options.ts";
import { ReadKeys } from "./read-keys.ts";
import { Witness } from "./witness.ts";

const FLUSHES = new Set(["flushdb", "flushall"]);

/** A read of the keys that are to be tracked for the command, if there are any. */
function readOf(invocation: Invocation): Invocation[] {
  if (!runsScript(invocation))
    return invocation.command.has("readonly") && invocation.keys.length > 0 ? [invocation] : [];
  const names = keysReadBy(invocation);
  return names.length > 0 ? [invocation.derive(["MGET", ...names])] : [];
}

/** As in Redis, CLIENT CACHING holds for the next command that is not itself CLIENT, or for a whole transaction. */
function keepsCaching({ name }: Command): boolean {
  return name.startsWith("client|") || name === "multi";
}

/** A client with CLIENT TRACKING on. Its keys are watched before they are read, so that no change falls in between. */
export class Tracking implements Feature {
  options: Options = { mode: "default", redirect: 0, prefixes: [], noloop: false };
  /** CLIENT CACHING has reversed the mode for the next command. */
  caching = false;
  redirectBroken = false;
  readonly #session: Session;
  #listener: ChangeListener | null = null;
  /** Its own flush may delete key by key, or shard by shard, and one message at the end stands for all. */
  #flushing: "quiet" | "missed" | null = null;
  /** Under REDIRECT, the tracked reads so far. The target's queue knows nothing of them. */
  #answered: Promise<unknown> = Promise.resolve();

  constructor(session: Session) {
    this.#session = session;
    session.tracking = true;
    session.proxy.counters.add(Count.tracking_clients);
  }

  /** Resolves with the reason, if changes cannot be heard. */
  async configure(options: Options): Promise<Reply | undefined> {
    const invalidate = (names: string[] | null): void => this.#invalidate(names);
    const session = this.#session;
    this.#listener ??=
      options.mode === "bcast" ? new Broadcast(session, invalidate) : new ReadKeys(session.proxy, invalidate);
    const listener = this.#listener;
    if (listener instanceof Broadcast) {
      const failure = await listener.opened();
      if (failure !== undefined) return failure;
      listener.prefixes = options.prefixes;
    }
    this.options = options;
    this.redirectBroken = false;
    return undefined;
  }

  release(): void {
    this.#listener?.close();
    this.#listener = null;
    this.#session.tracking = false;
    this.#session.proxy.counters.add(Count.tracking_clients, -1);
  }

  /** The new backend knows nothing of what the client has read. It is told so once a redirect's target is in place too. */
  carryOver(): Restore {
    const { options, caching } = this;
    const session = this.#session;
    session.drop(this);
    return async () => {
      const tracking = Object.assign(session.feature(Tracking), { caching });
      const failure = await tracking.configure(options);
      if (failure !== undefined) throw new ErrorReply(failure);
      void session.proxy.pause.ended?.then(() => tracking.#invalidate(null));
    };
  }

  /** The client may have cached keys of which the broadcast will tell it no more. */
  onRightsChanged(): void {
    if (this.options.mode === "bcast" && !this.#session.unrestricted) this.#listener?.invalidateAll();
  }

  onRejected(reply: Reply): Reply {
    this.caching &&= this.#session.transaction !== null;
    return reply;
  }

  describe(): { flags: string; fields: Record<string, number> } {
    const { mode, redirect } = this.options;
    return { flags: `t${this.redirectBroken ? "R" : ""}${mode === "bcast" ? "B" : ""}`, fields: { redir: redirect } };
  }

  decide(given: Invocation, next: Decide): Decision {
    const { command } = given;
    const { transaction } = this.#session;
    const isQueued =
      given.inTransaction || (transaction !== null && command.name !== "exec" && command.name !== "discard");
    if (isQueued) return next(given);
    const atOnce = transaction === null ? this.#readAtOnce(given, next) : null;
    if (atOnce !== null) return atOnce;
    const invocation = given.keep();
    const commands =
      command.name === "exec" && transaction ? transaction.queued.map((each) => each.invocation) : [invocation];
    const tracked = this.#trackedAmong(commands);
    const writes = commands.filter((each) => each.command.writes && this.#listener?.covers(each));
    const flushes = commands.some((each) => FLUSHES.has(each.command.name));
    const caching = this.caching || commands.some((each) => each.command.name === "client|caching");
    const spendsCaching = caching && !keepsCaching(command);
    if (tracked.length === 0 && writes.length === 0 && !flushes && !spendsCaching) return next(invocation);

    const run = async (): Promise<Reply> => {
      this.#flushing = flushes ? "quiet" : null;
      const serve = (): Promise<Reply> => perform(invocation, next);
      const reply = await this.#afterArming(tracked, () =>
        this.options.noloop ? this.#withoutLoop(invocation, commands, tracked, serve) : serve(),
      ).catch(replyFor);
      const hasMissed = this.#endFlush();
      // An EXEC whose keys could not be watched has not run, and is over all the same.
      if (this.#session.transaction === transaction) transaction?.end();
      this.caching = false;
      // A client that reads its cache right after its own write must find the invalidation there with the reply.
      if (hasMissed || (flushes && !reply.isError)) this.#listener?.invalidateAll();
      await Promise.all(commands.map((each) => each.command.writes && this.#listener?.catchUp(each)));
      return reply;
    };
    const isWitnessed = this.options.noloop && writes.length > 0;
    const special = transaction !== null || isWitnessed || flushes || runsScript(invocation);
    const inner = special || (tracked.length === 0 && (writes.length === 0 || this.caching)) ? null : next(invocation);
    if (!(inner instanceof Start && inner.keepsOrder(invocation))) return new Alone(run);
    const plan = inner.plan(invocation);
    return new Planned(tracked.length > 0 ? this.#delayed(invocation, plan) : this.#caughtUp(invocation, plan));
  }

  /** For a read of keys that a node watches already, as it does those that many clients read. Otherwise null. */
  #readAtOnce(read: Invocation, next: Decide): Start | null {
    const { mode, redirect } = this.options;
    if (this.caching || mode === "optin" || redirect !== 0 || !read.command.has("readonly") || runsScript(read))
      return null;
    const inner = next(read);
    return inner instanceof Start && inner.keepsOrder(read) && this.#listener?.armsAtOnce?.(read) ? inner : null;
  }

  /** Withholds the changes to the keys that `commands` write, and then reports those that may be somebody else's. */
  async #withoutLoop(
    invocation: Invocation,
    commands: Invocation[],
    tracked: Invocation[],
    serve: () => Promise<Reply>,
  ): Promise<Reply> {
    const session = this.#session;
    const listener = this.#listener;
    const writes = commands.filter((each) => each.command.writes && listener?.covers(each));
    const keys = writes.flatMap((write) => write.keys);
    const isInOneSlot = commands.every((each) => each.keys.every(({ slot }) => slot === keys[0]?.slot));
    // Such a command has a link of its own, and others' changes would be withheld for as long as it waits.
    const mayBlock = invocation.command.has("blocking");
    if (listener === null || keys.length === 0 || !isInOneSlot || mayBlock) return serve();
    const witness = await Witness.open(invocation, keys, this.options.mode === "bcast");
    if (witness === null) return serve();

    const catchUp = (): Promise<unknown> => Promise.all(writes.map((write) => listener.catchUp(write)));
    const names = new Map(keys.map(({ stored, name }) => [stored, name]));
    const withheld = new Set<string>();
    // The witness cannot speak for what happened before it was there.
    await catchUp();
    listener.withholds = (stored) => names.has(stored) && Boolean(withheld.add(stored));
    session.detour = witness;
    const reply = await serve();
    session.detour = null;
    await catchUp();
    listener.withholds = null;
    // A transaction or a script may have read a key after writing it, and the client must hear of its next change.
    const failures = await Promise.all(tracked.map((read) => this.#listener?.arm(read)));
    const isOwn = await witness.close();
    const changed = [...withheld].filter((stored) => failures.some(Boolean) || !isOwn(stored));
    if (changed.length > 0) this.#invalidate(changed.map((stored) => names.get(stored) as string));
    return reply;
  }

  #trackedAmong(commands: Invocation[]): Invocation[] {
    const { mode } = this.options;
    let { caching } = this;
    return commands.flatMap((each) => {
      caching ||= each.command.name === "client|caching" && isWord(each.args[2], mode === "optin" ? "yes" : "no");
      return (mode === "optin" ? caching : mode !== "optout" || !caching) ? readOf(each) : [];
    });
  }

  /** The read leaves once its keys are watched. Meanwhile later reads go on, and later writes wait. */
  #delayed(read: Invocation, inner: Plan): Plan {
    return {
      parts: [],
      merge: () => {
        this.caching = false;
        this.#session.order.readAside();
        return this.#afterArming([read], () => afterGates(read, () => sendPlan(read, inner)));
      },
    };
  }

  #caughtUp(write: Invocation, inner: Plan): Plan {
    return {
      parts: inner.parts,
      merge: async (replies) => {
        const reply = await inner.merge(replies);
        await this.#listener?.catchUp(write);
        return reply;
      },
    };
  }

  #afterArming(tracked: Invocation[], serve: () => Promise<Reply>): Promise<Reply> {
    const answer = Promise.all(tracked.map((read) => this.#listener?.arm(read))).then(
      (failures) => failures.find(Boolean) ?? serve(),
    );
    if (this.options.redirect !== 0 && tracked.length > 0)
      this.#answered = this.#answered.then(() => answer).then(() => {});
    return answer;
  }

  /** Whether a message was held back. */
  #endFlush(): boolean {
    const hasMissed = this.#flushing === "missed";
    this.#flushing = null;
    return hasMissed;
  }

  #invalidate(changed: string[] | null): void {
    if (this.#flushing !== null) {
      this.#flushing = "missed";
      return;
    }
    const { redirect, mode } = this.options;
    const { login, unrestricted } = this.#session;
    const seesAll = changed === null || unrestricted || mode !== "bcast";
    const names = seesAll ? changed : changed.filter((name) => login?.mayUseKey(name, KeyNeed.any));
    if (names?.length === 0) return;
    if (redirect === 0) tell(this.#session, names);
    else void this.#redirect(redirect, names);
  }

  async #redirect(id: number, names: string[] | null): Promise<void> {
    // Eviction can report a key before the read that is arming it has been noted.
    await Promise.resolve();
    await this.#answered;
    if (await reach(this.#session.proxy, id, names)) return;
    this.redirectBroken = true;
    const { protocol, connection } = this.#session;
    if (protocol === 3) connection.pushInOrder(push(3, ["tracking-redir-broken", id]));
  }
}
