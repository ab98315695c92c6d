// A cluster's primary, with as much of Redis 7 as the protocol meets. A reply is its RESP2 text.
import { RECORD_AND_PARTS } from "../../../src/atomic/protocol/shares.ts";
import { WHEN_FULL } from "../../../src/atomic/protocol/units.ts";
import { slotOf } from "../../../src/backend/slot.ts";

const OK = "+OK\r\n";
const OOM = "-OOM command not allowed when used memory > 'maxmemory'.\r\n";
const NOT_LOCAL = "-ERR Script attempted to access a non local key in a cluster node\r\n";
const TRYAGAIN = "-TRYAGAIN Multiple keys request during rehashing of slot\r\n";
const NEEDS_MEMORY = new Set(["SET", "APPEND", "HSET"]);
const KEYLESS = new Set(["HELLO", "SUBSCRIBE", "PUBLISH", "PUBSUB", "CLIENT"]);

const bulk = (text) => (text === undefined ? "$-1\r\n" : `$${text.length}\r\n${text}\r\n`);
const integer = (value) => `:${value}\r\n`;
const array = (replies) => `*${replies.length}\r\n${replies.join("")}`;

const slotsByTag = new Map();
/** Every key here has a hash tag. */
export const slotOfKey = (key) =>
  slotsByTag.getOrInsertComputed(key.slice(key.indexOf("{") + 1, key.indexOf("}")), slotOf);

function keysOf(args) {
  if (args[0] === "EVAL") return [args[3]];
  return args.slice(1, args[0] === "RENAME" ? 3 : 2);
}

export class Node {
  frozenUntil = 0;
  down = false;
  full = false;
  /** Strings, and Maps for hashes. */
  data = new Map();
  /** Each has `id`, `name`, `channels`, `hear(message)` and `kill()`. */
  connections = new Set();
  #world;

  constructor(world, index) {
    this.#world = world;
    this.label = `node:${index}`;
  }

  run(connection, commands, block, asking) {
    if (KEYLESS.has(commands[0][0])) return this.#runKeyless(connection, commands[0]);
    // MULTI looks at each command as it is queued, and a full node queues none.
    for (const args of commands) {
      const refusal = this.#redirect(keysOf(args), asking);
      if (refusal !== null) return refusal;
      if (this.full && (block || NEEDS_MEMORY.has(args[0]))) return OOM;
    }
    if (!block) return this.#execute(commands[0], asking);
    return (
      this.#redirect(commands.flatMap(keysOf), asking) ?? array(commands.map((args) => this.#execute(args, asking)))
    );
  }

  /** As Redis's getNodeByQuery. */
  #redirect(keys, asking) {
    const slot = slotOfKey(keys[0]);
    const [owner, importer] = [this.#world.owners.get(slot), this.#world.importers.get(slot)];
    if (owner !== this && !(importer === this && asking)) return `-MOVED ${slot} ${owner.label}\r\n`;
    if (importer === undefined || keys.every((key) => this.data.has(key))) return null;
    if (importer === this) return new Set(keys).size > 1 ? TRYAGAIN : null;
    return keys.some((key) => this.data.has(key)) ? TRYAGAIN : `-ASK ${slot} ${importer.label}\r\n`;
  }

  #store(key, value, written) {
    this.data.set(key, value);
    this.#world.writes.get(key)?.push(written);
  }

  #execute([name, key, ...args], asking) {
    const { data } = this;
    const value = data.get(key);
    switch (name) {
      case "GET":
        return bulk(value);
      case "SET":
        this.#store(key, args[0], args[0]);
        return OK;
      case "APPEND":
        this.#store(key, (value ?? "") + args[0], args[0]);
        return integer(data.get(key).length);
      case "RENAME":
        if (!data.delete(key)) return "-ERR no such key\r\n";
        this.#store(args[0], value, value);
        return OK;
      case "DEL":
      case "UNLINK":
        return integer(Number(data.delete(key)));
      case "HSET":
        for (let at = 0; at < args.length; at += 2) data.getOrInsert(key, new Map()).set(args[at], args[at + 1]);
        return integer(args.length / 2);
      case "HDEL": {
        const deleted = args.filter((field) => value?.delete(field));
        if (value?.size === 0) data.delete(key);
        return integer(deleted.length);
      }
      case "HMGET":
        return array(args.map((field) => bulk(value?.get(field))));
      case "HGETALL":
        return array([...(value ?? [])].flat().map(bulk));
      case "EVAL":
        if (key === WHEN_FULL) return this.#whenFull(args[1], args.slice(3), asking);
        if (key === RECORD_AND_PARTS) return this.#recordAndParts(args[1], args.slice(2), asking);
    }
    throw new Error(`the simulated node lacks ${name}`);
  }

  #recordAndParts(key, [count, ...flat], asking) {
    if (this.full) return OOM;
    this.#execute(["HSET", key, ...flat.splice(0, Number(count))], asking);
    while (flat.length > 0) {
      if (this.#redirect([flat[0]], asking) !== null) return NOT_LOCAL;
      this.#execute(["SET", ...flat.splice(0, 2)], asking);
    }
    return integer(1);
  }

  #whenFull(key, flat, asking) {
    const isSeveral = flat.length > Number(flat[0]) + 1;
    if (isSeveral && this.#redirect([`${key}:absent`], asking) !== null) return TRYAGAIN;
    const replies = [];
    while (flat.length > 0) {
      const args = flat.splice(0, Number(flat.shift()));
      replies.push(this.#redirect(keysOf(args), asking) === null ? this.#execute(args, asking) : NOT_LOCAL);
    }
    return array(replies);
  }

  #runKeyless(connection, [name, ...args]) {
    const connections = [...this.connections];
    const hearing = (channel) => connections.filter(({ channels }) => channels.includes(channel));
    if (name === "HELLO") connection.name = args[0] ?? connection.name;
    else if (name === "SUBSCRIBE") connection.channels = args;
    else if (name === "PUBLISH") return integer(hearing(args[0]).map((each) => each.hear(args[1])).length);
    else if (name === "PUBSUB")
      return array(args.slice(1).flatMap((each) => [bulk(each), integer(hearing(each).length)]));
    else if (args[0] === "KILL") connections.find(({ id }) => id === Number(args[2]))?.kill();
    else {
      // Without fencing, no link that carries data is ever found and killed.
      const listed = connections.filter(({ name }) => this.#world.without !== "fencing" || name.endsWith("/"));
      return bulk(listed.map(({ id, name }) => `id=${id} addr=sim name=${name} db=0\n`).join(""));
    }
    return OK;
  }
}
