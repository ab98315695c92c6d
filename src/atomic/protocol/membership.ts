// One incarnation of this worker on one primary: who else sends data there, and their gates.
//
// A node cannot lock a key, so its members do. Membership is a fact on the node: a member has named connections, and
// has left only when CLIENT LIST shows none of them. Unread commands of a killed connection never run, so safety rests on
// no clock. Time only decides when a silent member is put out.
import { isDenial } from "../../backend/redirect.ts";
import type { Argument } from "../../resp/frame.ts";
import { error } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import { Claims } from "./claims.ts";
import type { Entry } from "./gate-table.ts";
import type { Gates } from "./gates.ts";
import type { GateLink, Primary } from "./host.ts";
import {
  type Envelope,
  type GateRequest,
  linksIn,
  type Message,
  NO_HOME,
  parseEnvelope,
  workerOf,
} from "./messages.ts";

/** A member that is waited for is looked for on the node after this much silence, */
const LOOK_AFTER_MS = 20;
/** asked for a sign of life after this much, */
const PING_AFTER_MS = 200;
/** and put out after this much. */
const FROZEN_AFTER_MS = 2000;
/** Of the time between two looks, no more than this counts as silence: the node or this worker may be the slow one. */
const LONGEST_STEP_MS = 150;
const RETRY_MS = 20;
/** Ends the name of the gate link of a member that hears no gate and closes none. */
const DEAF = "/deaf";

interface Peer {
  heardAt: number;
  silentMs: number;
  /** It is being fenced, or what it left is being looked for. */
  leaving: boolean;
  gates: Map<number, Entry>;
  /** Where its gates could have records. Such a slot may have left the node since. */
  homes: Set<number>;
}

/** This worker's gate, as far as it concerns one primary. */
export interface OwnGate {
  readonly request: GateRequest;
  /** The members whose confirmation is missing. */
  readonly awaited: Set<string>;
  /** It waits for no confirmation any more. */
  readonly running: boolean;
  published: boolean;
  onConfirmed(): void;
  onMembershipEnded(): void;
}

export class Membership {
  /** `barred`: the node does not let it take part, so clients' calls pass no gate and none can be closed. */
  state: "joining" | "active" | "barred" | "ended" = "joining";
  /** Why it is barred. */
  denial: Reply | null = null;
  barredAt = 0;
  readonly peers = new Map<string, Peer>();
  readonly #gates: Gates;
  readonly #link: GateLink;
  /** One of them may move, while this joins, to a node that has been searched for unfinished commits already. */
  readonly #firstHomes: number[];
  readonly #own = new Set<OwnGate>();
  /** While joining: the members that have not said hello. */
  readonly #strangers = new Set<string>();
  readonly #greeted = new Set<string>();
  #onStrangersMet = (): void => {};
  #outbox: Message[] = [];
  #publishing = false;
  #looking = false;
  #lookedAt = 0;

  constructor(
    gates: Gates,
    readonly node: Primary,
    readonly name: string,
  ) {
    this.#gates = gates;
    this.#firstHomes = gates.host.homesOf(node);
    gates.host.suspend(node);
    this.#link = gates.host.openGateLink(
      node,
      name,
      (text) => this.#hear(text),
      () => this.end(),
    );
    void this.#join();
  }

  get ended(): boolean {
    return this.state === "ended";
  }

  /** Whether anything here waits for another member. */
  get waits(): boolean {
    return this.peers.keys().some((name) => this.#waitsFor(name));
  }

  end(): void {
    if (this.ended) return;
    const wasActive = this.state === "active";
    this.state = "ended";
    this.#link.close();
    this.#gates.onMembershipEnded(this, wasActive);
    for (const gate of [...this.#own]) gate.onMembershipEnded();
    for (const name of [...this.peers.keys()]) this.#forget(name);
    this.#onStrangersMet();
  }

  /** Stands aside if the reply says that a right is missing which joining needs. Listed, it would be waited for. */
  bar(reply: Reply): boolean {
    if (this.state !== "joining" || !reply.isError || !isDenial(reply.text)) return false;
    this.#link.withdraw();
    const cause = `the backend's user may not take part in the gates between proxies (${reply.text})`;
    this.#standAside(error(`NOPERM ${cause}, which commands across slots need in order to be atomic`));
    return true;
  }

  #standAside(denial: Reply): void {
    this.state = "barred";
    this.denial = denial;
    this.barredAt = this.#gates.host.now();
    for (const name of [...this.peers.keys()]) this.#forget(name);
    this.#gates.onJoined(this);
  }

  /**
   * From Redis 8.8 on a full node refuses SUBSCRIBE, and clients must still be able to empty it. That is safe while no
   * member there can close a gate. One that joins later finds this one unsubscribed, and fences it first.
   */
  async #joinDeaf(): Promise<void> {
    const { host, recovery } = this.#gates;
    await this.#insist(["CLIENT", "SETNAME", this.name + DEAF]);
    const links = linksIn((await this.#insist(["CLIENT", "LIST"])).text);
    const deaf = new Set(links.filter(({ name }) => name.endsWith(DEAF)).map(({ member }) => member));
    if (!links.every(({ member }) => deaf.has(member))) return host.sleep(RETRY_MS).then(() => this.end());
    await recovery.search(this, this.#firstHomes);
    if (this.state !== "joining") return;
    const cause = "is full and refuses SUBSCRIBE, which the proxy needs for commands across slots";
    this.#standAside(error(`OOM ${this.node.label} ${cause}. Commands within one slot still work`));
  }

  /** A worker that is alone on the node tells nobody. Whoever joins later is told in the hello. */
  request(gate: OwnGate): void {
    this.#own.add(gate);
    for (const name of this.peers.keys()) gate.awaited.add(name);
    gate.published = this.peers.size > 0;
    if (gate.published) this.#say(["close", gate.request]);
  }

  release(gate: OwnGate): void {
    if (this.#own.delete(gate) && gate.published) this.#say(["open", gate.request.time]);
  }

  /** Looks for the members that are waited for and silent. Redis announces no departure. */
  async look(): Promise<void> {
    const { host } = this.#gates;
    const isSuspect = ([name, peer]: [string, Peer]): boolean =>
      !peer.leaving && host.now() - peer.heardAt >= LOOK_AFTER_MS && this.#waitsFor(name);
    const suspects = this.#looking ? [] : [...this.peers].filter(isSuspect);
    if (suspects.length === 0) return;
    this.#looking = true;
    const askedAt = host.now();
    const counts = (await this.#link.call(["PUBSUB", "NUMSUB", ...suspects.map(([name]) => name)])).elements();
    const step = Math.min(host.now() - this.#lookedAt, LONGEST_STEP_MS);
    this.#looking = false;
    this.#lookedAt = host.now();
    if (counts.length === 0) return;
    for (const [at, [name, peer]] of suspects.entries()) {
      if (counts[2 * at + 1].integer === 0) void this.putOut(name);
      if (peer.leaving || peer.heardAt > askedAt) continue;
      peer.silentMs += step;
      if (peer.silentMs >= FROZEN_AFTER_MS) this.#gates.onFrozen(workerOf(name));
      else if (peer.silentMs >= PING_AFTER_MS) this.#say(["ping", name]);
    }
  }

  async dropDeparted(): Promise<void> {
    const names = [...this.peers.keys()];
    if (names.length === 0) return;
    const counts = (await this.#link.call(["PUBSUB", "NUMSUB", ...names])).elements();
    await Promise.all(names.map((name, at) => counts[2 * at + 1]?.integer === 0 && this.putOut(name)));
  }

  /** Its gates stay closed until it can write no more and its unfinished commits have gates of their own. */
  async putOut(name: string): Promise<void> {
    const peer = this.peers.get(name);
    if (peer === undefined || peer.leaving) return;
    peer.leaving = true;
    await this.fence((link) => link.member === name);
    // With no gate it may still have left records, which hold nobody up.
    const searched = this.#gates.recovery.search(this, [...peer.homes]);
    if (peer.gates.size > 0) await searched;
    if (this.peers.get(name) === peer) this.#forget(name);
  }

  /** Resolves once the node has no such connection, or this membership has ended. */
  async fence(matches: (link: { name: string; member: string }) => boolean): Promise<void> {
    const { host } = this.#gates;
    for (let round = 0; !this.ended; round++) {
      const links = linksIn((await this.#insist(["CLIENT", "LIST"])).text).filter(matches);
      if (links.length === 0) return;
      if (round === 0) host.note("fencing", `${workerOf(links[0].member)} on ${this.node.label}`);
      const kills = await Promise.all(links.map(({ id }) => this.#link.call(["CLIENT", "KILL", "ID", id])));
      // Where CLIENT KILL is denied, the connections must close by themselves.
      if (kills.some((reply) => reply.isError)) await host.sleep(10 * RETRY_MS);
    }
  }

  /** Subscribed first, so that of two that join at once at least one hears or lists the other. */
  async #join(): Promise<void> {
    const { host, recovery } = this.#gates;
    let refusal = await this.#link.subscribe([this.#link.channel, this.name]);
    while (refusal !== null && !isDenial(refusal.text) && !this.ended) {
      if (refusal.text.startsWith("OOM ")) return this.#joinDeaf();
      await host.sleep(RETRY_MS);
      refusal = await this.#link.subscribe([this.#link.channel, this.name]);
    }
    const probes = [["PUBSUB", "NUMSUB", this.name], ["CLIENT", "LIST"], this.#publication([["join"]])];
    const replies = refusal === null ? await Promise.all(probes.map((args) => this.#insist(args, true))) : [refusal];
    if (this.ended) return;
    if (replies.some((reply) => this.bar(reply))) return;
    for (const { member } of linksIn(replies[1].text)) {
      if (member === this.name || this.#greeted.has(member)) continue;
      this.#peer(member);
      this.#strangers.add(member);
    }
    this.#gates.watch();
    if (this.#strangers.size > 0) await new Promise<void>((resolve) => (this.#onStrangersMet = resolve));
    await recovery.search(this, this.#firstHomes);
    if (this.state !== "joining") return;
    this.state = "active";
    this.#greeted.clear();
    this.#gates.onJoined(this);
  }

  /** A node that runs a long script or loads its data refuses for a while. */
  async #insist(args: Argument[], takesDenial = false): Promise<Reply> {
    for (;;) {
      const reply = await this.#link.call(args);
      if (!reply.isError || this.ended || this.state === "barred" || (takesDenial && isDenial(reply.text)))
        return reply;
      await this.#gates.host.sleep(isDenial(reply.text) ? 10 * RETRY_MS : RETRY_MS);
    }
  }

  #publication(messages: Message[]): Argument[] {
    const envelope: Envelope = [this.name, this.#gates.clock, messages];
    return ["PUBLISH", this.#link.channel, JSON.stringify(envelope)];
  }

  /** One message is on its way at a time, and carries all that was said meanwhile. */
  #say(message: Message): void {
    if (this.ended || this.state === "barred") return;
    this.#outbox.push(message);
    if (this.#publishing) return;
    this.#publishing = true;
    this.#gates.host.atEndOfTurn(async () => {
      while (this.#outbox.length > 0 && !this.ended) await this.#insist(this.#publication(this.#outbox.splice(0)));
      this.#publishing = false;
    });
  }

  #waitsFor(name: string): boolean {
    if (this.#strangers.has(name) || this.peers.get(name)?.gates.size) return true;
    return this.#own.values().some(({ awaited }) => awaited.has(name));
  }

  #peer(name: string): Peer {
    const heardAt = this.#gates.host.now();
    return this.peers.getOrInsertComputed(name, () => {
      this.#gates.onCompany();
      for (const gate of this.#own) if (!gate.running) gate.awaited.add(name);
      return { heardAt, silentMs: 0, leaving: false, gates: new Map(), homes: new Set() };
    });
  }

  #forget(name: string): void {
    const { gates } = this.peers.get(name) as Peer;
    this.peers.delete(name);
    for (const entry of gates.values()) this.#gates.remove(entry);
    for (const gate of [...this.#own]) if (gate.awaited.delete(name)) gate.onConfirmed();
    this.#meet(name);
    this.#gates.onCompany();
  }

  #meet(name: string): void {
    if (this.state === "joining") this.#greeted.add(name);
    if (this.#strangers.delete(name) && this.#strangers.size === 0) this.#onStrangersMet();
  }

  #hear(text: string): void {
    const envelope = parseEnvelope(text);
    if (envelope === null) return;
    const [from, clock, messages] = envelope;
    if (from === this.name || this.ended || this.state === "barred") return;
    this.#gates.clock = Math.max(this.#gates.clock, clock);
    // It was listed before it had subscribed, and taken for gone. Once it is fenced it will come again.
    const peer = this.#peer(from);
    peer.heardAt = this.#gates.host.now();
    peer.silentMs = 0;
    if (peer.leaving && messages[0][0] === "join") this.peers.set(from, { ...peer, leaving: false });
    for (const message of messages) this.#take(from, this.#peer(from), message);
  }

  #take(from: string, peer: Peer, message: Message): void {
    switch (message[0]) {
      case "join":
        // It has no gates yet, so its join is as good as a hello.
        this.#meet(from);
        return void this.#greet(from);
      case "hello":
        if (message[1] !== this.name) return;
        for (const request of message[2]) this.#close(from, peer, request, true);
        // Plain requests wait for those gates now, so none of them may be left waiting for the requests.
        if (message[2].length > 0) this.#gates.makeWay(({ kind }) => kind === "turn");
        return this.#meet(from);
      case "close":
        return this.#close(from, peer, message[1], false);
      case "confirm":
        if (message[1] !== this.name) return;
        for (const gate of this.#own)
          if (gate.request.time === message[2] && gate.awaited.delete(from)) gate.onConfirmed();
        return;
      case "open": {
        const gate = peer.gates.get(message[1]);
        peer.gates.delete(message[1]);
        return gate && this.#gates.remove(gate);
      }
      case "ping":
        if (message[1] === this.name) this.#say(["pong"]);
    }
  }

  /** A gate that still waits is asked for as usual. Taken for closed, it could hold up a request that it waits for. */
  async #greet(name: string): Promise<void> {
    await this.#gates.orderedReads.ended();
    const inUse: GateRequest[] = [];
    for (const gate of this.#own) {
      gate.published = true;
      if (gate.running) inUse.push(gate.request);
      else this.#say(["close", gate.request]);
    }
    this.#say(["hello", name, inUse]);
  }

  /** A gate that comes with a hello is in use already, so it is closed at once. */
  #close(from: string, peer: Peer, { time, claims, home, stepwise }: GateRequest, inUse: boolean): void {
    const gates = this.#gates;
    const known = peer.gates.get(time);
    if (known !== undefined) {
      known.closed ||= inUse;
      known.foundClosed ||= inUse;
      return;
    }
    let confirming = false;
    const entry: Entry = {
      kind: "foreign",
      time,
      worker: workerOf(from),
      claims: new Claims(claims),
      closed: inUse,
      foundClosed: inUse,
      running: false,
      onChange: async () => {
        if (confirming || !gates.table.isClear(entry)) return;
        confirming = entry.closed = true;
        await gates.drain(this, entry.claims, stepwise);
        this.#say(["confirm", from, time]);
      },
    };
    peer.gates.set(time, entry);
    if (home !== NO_HOME) peer.homes.add(home);
    gates.add(entry);
    entry.onChange();
  }
}
