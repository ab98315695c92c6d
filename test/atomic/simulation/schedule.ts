// One seeded run: a small cluster, a few workers with their clients, some faults, and then the checks.
import { tagForSlot } from "../../../src/backend/slot.ts";
import { checkHistory } from "./checker.ts";
import { inventOperation, perform } from "./clients.ts";
import { FAULTS } from "./faults.ts";
import { HOME_STEP, SimulatedHost } from "./host.ts";
import { Node } from "./node.ts";
import { Scheduler } from "./scheduler.ts";

const KINDS = ["get", "write", "passing", "mget", "mset", "multi", "move", "rename", "steps"];
/** All must have come to rest after this much virtual time. */
const LONGEST_MS = 60_000;
const START_MS = 1000;
const DULL_MS = 45;
/** A fault may hold an operation up for so long, and a freeze for that long. */
const FAULT_MS = 1000;
const FREEZE_MS = 3000;

class World {
  hosts = [];
  /** By slot. */
  owners = new Map();
  importers = new Map();
  history = [];
  violations = [];
  /** Orders the clients' requests and replies. */
  instant = 0;
  connectionsMade = 0;
  dullFrom = Infinity;
  /** The longest that the faults so far may hold up an operation. */
  #excusedMs = 0;
  #operations = 0;
  /** Each strikes so many commands after the one before. */
  #faults;
  #aimsAtCommits;
  #counts;

  constructor(seed, { without, log = null, counts = {}, faults, kinds }) {
    const scheduler = new Scheduler(seed, log);
    this.scheduler = scheduler;
    this.without = without;
    this.#counts = counts;
    this.jitter = scheduler.pick([0, 0.03, 0.15]);
    this.timeoutMs = scheduler.pick([300, 1000, 5000]);
    this.nodes = Array.from({ length: scheduler.between(2, 3) }, (_, index) => new Node(this, index));
    for (const [index, node] of this.nodes.entries()) {
      for (const offset of [0, 1, HOME_STEP]) this.owners.set(2 * index * HOME_STEP + offset, node);
    }
    this.slots = [...this.owners.keys()];
    // Each node keeps a slot for its records.
    this.movable = this.slots.filter((slot) => slot % (2 * HOME_STEP) !== HOME_STEP);
    this.keys = Array.from({ length: scheduler.between(2, 5) }, (_, at) => {
      const near = this.movable.filter((slot) => at > 1 || this.owners.get(slot) === this.nodes[at]);
      return `{${tagForSlot(scheduler.pick(near))}}${"abcde"[at]}`;
    });
    this.writes = new Map(this.keys.map((key) => [key, []]));
    // A run that leaves some kinds out gets further with the others.
    this.kinds = kinds ?? scheduler.some(KINDS, scheduler.between(3, KINDS.length));
    const names = faults ?? scheduler.some(Object.keys(FAULTS), scheduler.between(1, 4));
    /** The node that slots may move away from. */
    this.giver = names.includes("slot moved") ? scheduler.pick(this.nodes) : null;
    this.#faults = Array.from({ length: scheduler.between(0, scheduler.pick([4, 4, 12])) }, () => ({
      name: scheduler.pick(names),
      commands: scheduler.between(1, scheduler.pick([3, 10, 25])),
    }));
    this.#aimsAtCommits = scheduler.chance(0.6);
  }

  count(event) {
    this.#counts[event] = (this.#counts[event] ?? 0) + 1;
  }

  /** As in joinPrimaries, it takes clients once it has joined, or has tried for long enough. */
  async startWorker(clients = this.scheduler.between(1, 2)) {
    const host = new SimulatedHost(this, `w${this.scheduler.between(10, 99)}${this.hosts.length}`);
    const deadline = this.giver === null ? host.now() + START_MS : Infinity;
    this.hosts.push(host);
    for (let ms = 2; !host.joined && host.now() < deadline; ms *= 1.5) await host.sleep(ms);
    host.serves = true;
    for (let client = 0; client < clients; client++) void this.#runClient(host, this.scheduler.between(1, 2));
  }

  async #runClient(host, operations) {
    for (let left = operations; left > 0; left--) {
      await host.sleep(this.scheduler.fraction() * 2);
      await perform(host, inventOperation(this, ++this.#operations));
    }
  }

  onCommand(connection, commands, reply) {
    const { scheduler } = this;
    const { host, node, id } = connection;
    const [name, , text] = commands[0];
    if (name === "PUBSUB" || (name === "PUBLISH" && /\[\["p[io]ng"(?!.*"(close|open|confirm|hello)")/.test(text)))
      return;
    const said = () => commands.map((args) => args.map((arg) => (/^(#!|--)/.test(arg) ? "…" : arg)).join(" "));
    scheduler.log?.(`${host.worker}/${id} ${node.label} ${said().join(" | ")} -> ${reply}`.replace(/\s+/g, " "));
    const fault = this.#faults[0];
    this.dullFrom = scheduler.now + DULL_MS;
    if (this.#aimsAtCommits && !/^(HSET|HMGET|DEL|SET|HDEL|UNLINK|EVAL)$/.test(name)) return;
    if (fault === undefined || (this.history.length === 0 && scheduler.chance(0.95))) return;
    if (--fault.commands > 0) return;
    this.#faults.shift();
    const target = scheduler.pick(scheduler.chance(0.7) ? [connection] : [...scheduler.pick(this.nodes).connections]);
    scheduler.after(0, () => this.#strike(fault.name, target ?? connection));
  }

  #strike(name, connection) {
    const { scheduler } = this;
    scheduler.log?.(`FAULT ${name}: ${connection.host.worker}/${connection.id} ${connection.node.label}`);
    this.count(name);
    this.#excusedMs += name.endsWith("frozen") ? FREEZE_MS : FAULT_MS;
    FAULTS[name](this, connection);
    // Someone must look while the others find out, and while they clear up.
    scheduler.after(scheduler.fraction() * scheduler.pick([2, 30, 80]), () => {
      const host = scheduler.pick(this.hosts.filter(({ serves, dead }) => serves && !dead));
      if (host !== undefined) void this.#runClient(host, 2);
    });
  }

  get #living() {
    return this.hosts.filter(({ dead }) => !dead);
  }

  #comesToRest(phase) {
    this.scheduler.log?.(`PHASE ${phase}`);
    if (this.scheduler.run(LONGEST_MS)) return true;
    this.violations.push(`restless: the workers are still busy long after ${phase}`);
    return false;
  }

  run() {
    const { scheduler } = this;
    const workers = scheduler.pick([1, 2, 2, 2, 3, 3, 4]);
    for (let at = 0; at < workers; at++) scheduler.after(scheduler.fraction() * 3, () => this.startWorker());
    if (!this.#comesToRest("the start")) return;
    this.#faults = [];
    if (this.#living.length === 0) void this.startWorker(0);
    for (const { gates } of this.#living) void gates.census();
    if (!this.#comesToRest("the last fault")) return;
    const tasks = [{ name: "last", reads: this.keys, writes: [] }];
    const last = { id: ++this.#operations, kind: "multi", tasks, protocol: 2 };
    // It may have to wait until a worker that is frozen for good is put out.
    for (const host of this.#living) host.timeoutMs = 5000;
    void perform(scheduler.pick(this.#living), last);
    if (!this.#comesToRest("the last read")) return;
    // Until it is put out or ends, a frozen worker is a member, and its records are its own.
    for (const host of this.hosts) if (host.dead) for (const connection of [...host.connections]) connection.hangUp();
    if (!this.#comesToRest("the end of the frozen")) return;
    for (const { gates } of this.#living) void gates.census();
    if (!this.#comesToRest("the last look")) return;
    this.#checkRemains(last);
    this.violations.push(...checkHistory(this.history, this.writes));
  }

  #checkRemains(last) {
    const report = (text) => this.violations.push(text);
    for (const operation of this.history) {
      const { id, host, ended, outcome, result, tookMs } = operation;
      if (tookMs > FAULT_MS + this.#excusedMs) report(`slow: ${id} took ${Math.round(tookMs)} ms`);
      if (!ended && !host.dead) report(`unanswered: ${id}`);
      else if (outcome !== "done" && (this.#excusedMs === 0 || operation === last))
        report(`refused: ${id} got ${result}`);
    }
    for (const { worker, gates, joined } of this.#living) {
      if (gates.count > 0) report(`closed: ${worker} still knows of a gate`);
      if (!joined) report(`suspended: ${worker} has not joined every node`);
    }
    for (const { data } of this.nodes) {
      for (const [key, value] of data) {
        if (!this.writes.has(key)) report(`left over: ${key} ${value instanceof Map ? [...value.keys()] : ""}`);
      }
    }
  }
}

/**
 * Gives the violations, each of which starts with its rule and a colon. `without` takes "fencing" or "recovery" out,
 * `log` gets a line for all that happens, and `counts` is told how often each thing did. `faults` and `kinds` narrow
 * the choice of faults and of operations.
 */
export function simulate(seed, options = {}) {
  const world = new World(seed, options);
  world.run();
  return world.violations;
}
