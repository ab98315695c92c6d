// One worker: the real gates and recovery, on the promises of atomic/cluster-host.ts.

import { Gates } from "../../../src/atomic/protocol/gates.ts";
import { GATE_PREFIX } from "../../../src/atomic/protocol/messages.ts";
import { Recovery } from "../../../src/atomic/protocol/recovery.ts";
import { commandsIn } from "../../../src/atomic/protocol/units.ts";
import { Failure, notRun, outcomeOf, outcomeUnknown } from "../../../src/backend/failures.ts";
import { parseRedirect } from "../../../src/backend/redirect.ts";
import { resume } from "./clients.ts";
import { Connection, DataLink } from "./links.ts";
import { Router } from "./router.ts";

export const HOME_STEP = 256;
const REFRESH_MS = 5;
const ASKED_MS = 1000;
const JUST_MOVED_MS = 1000;
const NO_RECOVERY = { async finish() {}, async search() {} };

export class SimulatedHost {
  longestArgument = 1 << 20;
  restricted = false;
  frozenUntil = 0;
  connections = new Set();
  permits = new Map();
  router = new Router(this);
  /** By node, and then by protocol. */
  links = new Map();
  /** What it last learnt of the cluster. */
  #view;
  #owners;
  #asked = new Map();
  #calmFrom = 0;
  #endOfTurn = [];

  constructor(world, worker) {
    Object.assign(this, { world, worker, timeoutMs: world.timeoutMs });
    this.gates = new Gates(this);
    this.gates.recovery =
      world.without === "recovery" ? NO_RECOVERY : new Recovery(this.gates, (commit) => resume(this, commit));
    this.refresh();
  }

  get dead() {
    return this.frozenUntil === Infinity;
  }

  get joined() {
    return !this.primaries().some((node) => this.router.suspended.has(node));
  }

  get calm() {
    return this.#view.importers.size === 0 && this.now() >= this.#calmFrom;
  }

  refresh() {
    const { nodes, owners, importers } = this.world;
    if (this.#view?.importers.size > 0) this.#calmFrom = this.now() + JUST_MOVED_MS;
    this.#view = { nodes: [...nodes], owners: new Map(owners), importers: new Map(importers) };
    this.#owners = new Map(owners);
    this.gates.review();
  }

  after(ms, work) {
    this.world.scheduler.after(ms, work, this);
  }

  link(node, protocol = 2) {
    const lanes = this.links.getOrInsertComputed(node, () => new Map());
    return lanes.getOrInsertComputed(protocol, () => new DataLink(this, node));
  }

  allowanceMs() {
    return 0;
  }

  now() {
    return this.world.scheduler.now;
  }

  sleep(ms) {
    const { scheduler, dullFrom } = this.world;
    // Timers may fire late. Where nothing else has happened for a while they do, which saves most of a run's time.
    const lateness = scheduler.now > dullFrom ? 120 : scheduler.fraction();
    return new Promise((resolve) => this.after(ms + lateness, resolve));
  }

  atEndOfTurn(work) {
    if (this.#endOfTurn.push(work) > 1) return;
    this.after(this.world.scheduler.fraction() / 20, () => {
      for (const each of this.#endOfTurn.splice(0)) each();
    });
  }

  note(event, detail = "") {
    this.world.count(event === "recovery" ? `recovery ${detail}` : event);
    this.world.scheduler.log?.(`${this.worker} notes ${event} ${detail}`);
  }

  allPrimaries() {
    return this.primaries();
  }

  primaries() {
    return this.#view.nodes;
  }

  primaryOf(slot) {
    return this.#owners.get(slot) ?? null;
  }

  importerOf(slot) {
    const owner = this.primaryOf(slot);
    const asked = this.#asked.get(slot);
    if (asked !== undefined && asked.importer !== owner && this.now() < asked.until) return asked.importer;
    const { owners, importers } = this.#view;
    return importers.has(slot) ? [importers.get(slot), owners.get(slot)].find((node) => node !== owner) : null;
  }

  homesOf(node) {
    const homes = this.world.slots.filter((slot) => slot % HOME_STEP === 0 && this.#view.owners.get(slot) === node);
    const isSettled = (slot) => this.primaryOf(slot) === node && this.importerOf(slot) === null;
    return this.calm ? homes : [...new Set([...homes.filter(isSettled), ...homes])];
  }

  outageOf(node) {
    const since = this.link(node).downSince;
    return since === 0 ? null : { since, error: notRun(`${node.label} is down`) };
  }

  openGateLink(node, name, onMessage, onLost) {
    const cause = `lost the link to ${node.label}`;
    let wanted = true;
    let serial = 0;
    const connection = new Connection(this, node, (owed) => {
      for (const { onReply } of owed) onReply(outcomeUnknown(cause));
      if (wanted) onLost();
    });
    const call = (args) =>
      new Promise((onReply) =>
        connection.closed ? onReply(notRun(cause)) : connection.send({ commands: [args], onReply }),
      );
    const close = () => {
      wanted = false;
      connection.close();
    };
    connection.onMessage = onMessage;
    void call(["HELLO", `${name}/`]);
    this.permits.set(node, {
      nameLink: () => `${name}/${++serial}`,
      confirm: async () => !((await call(["HELLO"])) instanceof Failure),
    });
    for (const link of this.links.get(node)?.values() ?? []) link.renew();
    const subscribe = (channels) => call(["SUBSCRIBE", ...channels]).then((reply) => (reply.isError ? reply : null));
    return { channel: GATE_PREFIX + node.label, call, subscribe, close, withdraw: close };
  }

  suspend(node) {
    this.router.suspended.add(node);
  }

  resume(node) {
    this.router.suspended.delete(node);
    this.router.onJoined();
  }

  drain(_node, claims) {
    return this.router.drain(claims);
  }

  send(node, { commands, block, protocol, read }, asking) {
    const link = this.link(node, protocol);
    if (link.downSince !== 0) return Promise.resolve(notRun(`${node.label} is down`));
    return new Promise((onReply) => link.send({ commands, block, asking, read, onReply }));
  }

  sendEach(node, bytes, _count, protocol) {
    return Promise.all(commandsIn(bytes).map((command) => this.send(node, { commands: [command], protocol }, false)));
  }

  turnedAway(reply, _from, slot) {
    if (outcomeOf(reply, true) !== "notRun") return null;
    const redirect = parseRedirect(reply.text);
    if (!(reply instanceof Failure)) this.#calmFrom = this.now() + JUST_MOVED_MS;
    if (redirect === null) return { redirected: false, importer: null };
    const target = this.primaries().find(({ label }) => label === redirect.address);
    this.world.count(redirect.kind);
    if (target === undefined) this.after(REFRESH_MS, () => this.refresh());
    else if (redirect.kind === "MOVED") this.#owners.set(slot, target);
    else this.#asked.set(slot, { importer: target, until: this.now() + ASKED_MS });
    return { redirected: true, importer: redirect.kind === "ASK" ? target : null };
  }
}
