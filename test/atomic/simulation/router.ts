// The way of clients' calls to the nodes, with the promises of backend/router.ts.
import { notRun } from "../../../src/backend/failures.ts";

const RETRY_MS = 10;

export class Router {
  suspended = new Set();
  /** The calls that a gate must wait for. */
  #owed = new Set();
  #held = new Set();
  /** The slots whose calls have waited for a suspended node, each with whether it has asked for its turn. */
  #withheld = new Map();
  #host;
  #retrying = false;

  constructor(host) {
    this.#host = host;
  }

  /** Whether a call would leave at once. */
  isOpen(slot, lane) {
    const node = this.#host.primaryOf(slot);
    return this.#held.size === 0 && !this.suspended.has(node) && this.#host.link(node, lane).downSince === 0;
  }

  /** Resolves with the reply. `onDetour` is called if the call is sent again. */
  send(slot, args, lane, { onDetour, holdsTurn } = {}) {
    return new Promise((resolve) => {
      const deadline = this.#host.now() + this.#host.timeoutMs;
      const call = { slot, args, lane, onDetour, holdsTurn, resolve, deadline, importer: null, drains: [] };
      if (!this.#held.values().some((other) => other.slot === slot)) this.#withheld.delete(slot);
      this.#held.add(call);
      this.#release(call);
    });
  }

  drain(claims) {
    const calls = [...this.#owed].filter(({ slot }) => claims.covers(slot));
    return calls.length === 0 ? null : Promise.all(calls.map(({ drains }) => new Promise((end) => drains.push(end))));
  }

  onJoined() {
    for (const call of this.#owed) call.ungated = true;
    for (const { slot } of this.#held) this.#withheld.getOrInsert(slot, false);
    this.releaseAll();
  }

  releaseAll() {
    for (const call of [...this.#held]) this.#release(call);
  }

  #withholds(slot) {
    const withheld = this.#withheld;
    if (withheld.get(slot) === true) this.#host.gates.makeWayTo(slot);
    if (this.suspended.has(this.#host.primaryOf(slot))) withheld.getOrInsert(slot, false);
    else if (withheld.get(slot) === false) {
      const turn = this.#host.gates.turnOf(slot);
      if (turn === null) withheld.delete(slot);
      else withheld.set(slot, true);
      void turn?.then(() => {
        withheld.set(slot, false);
        this.#withholds(slot);
        this.releaseAll();
      });
    }
    return withheld.has(slot);
  }

  #release(call) {
    const host = this.#host;
    const node = call.importer ?? host.primaryOf(call.slot);
    const link = host.link(node, call.lane);
    const withheld = this.#withholds(call.slot) && !call.holdsTurn?.();
    if (withheld) this.#discharge(call);
    else this.#owed.add(call);
    if (!withheld && !this.suspended.has(node) && link.downSince === 0) {
      this.#held.delete(call);
      const onReply = (reply) => this.#onReply(call, node, reply);
      link.send({ commands: [call.args], asking: call.importer !== null, read: call.args[0] === "GET", onReply });
    } else if (host.now() >= call.deadline) this.#answer(call, notRun(`${node.label} cannot be used`));
    else this.#retrySoon();
  }

  #retrySoon() {
    if (this.#retrying) return;
    this.#retrying = true;
    this.#host.after(RETRY_MS, () => {
      this.#retrying = false;
      this.releaseAll();
    });
  }

  #onReply(call, node, reply) {
    const away = reply.isError ? this.#host.turnedAway(reply, node, call.slot) : null;
    if (away === null) return this.#answer(call, reply);
    call.onDetour?.();
    if (call.ungated) this.#withheld.getOrInsert(call.slot, false);
    call.ungated = false;
    call.importer = away.importer;
    this.#held.add(call);
    if (away.redirected) this.#release(call);
    else this.#retrySoon();
  }

  #answer(call, reply) {
    this.#held.delete(call);
    call.resolve(reply);
    this.#discharge(call);
  }

  #discharge(call) {
    this.#owed.delete(call);
    for (const end of call.drains.splice(0)) end();
  }
}
