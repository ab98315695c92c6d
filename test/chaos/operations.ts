// What a client can send. An operation is its commands, its events (see checker.ts), and `results`, which turns the last
// command's reply into one result for each event, or gives undefined when that reply cannot be this operation's.
import { ReplyError } from "../support/connection.ts";

/** Every key carries one of these hash tags, so that moving a few slots disturbs all the traffic. Two start on each shard. */
export const TAGS = ["a", "b", "c", "d", "f", "g"];
export const DATABASES = [0, 1, 7];
const TOKEN_BYTES = 8;

export const SCRIPT = `local lengths = {}
for i, key in ipairs(KEYS) do lengths[i] = redis.call("APPEND", key, ARGV[i]) end
return lengths`;
const SCRIPT_SHA = new Bun.CryptoHasher("sha1").update(SCRIPT).digest("hex");

export function tokenFor(number) {
  return `<${number.toString(36).padStart(TOKEN_BYTES - 2, "0")}>`;
}

export function tokensIn(value) {
  return value?.match(/<[^<]*|[^<]+/g) ?? [];
}

const RESULTS = {
  append: (reply) => (Number.isInteger(reply) && reply % TOKEN_BYTES === 0 ? reply / TOKEN_BYTES : undefined),
  read: (reply) => (reply === null || (typeof reply === "string" && reply[0] === "<") ? reply : undefined),
};

function resultOf(event, reply) {
  return reply instanceof ReplyError ? reply : RESULTS[event.kind](reply);
}

function single(command, event) {
  return { commands: [command], events: [event], results: (reply) => [resultOf(event, reply)] };
}

function several(commands, events) {
  const fits = (reply) => Array.isArray(reply) && reply.length === events.length;
  const results = (reply) => {
    if (reply instanceof ReplyError) return events.map(() => reply);
    return fits(reply) ? events.map((event, at) => resultOf(event, reply[at])) : undefined;
  };
  return { commands, events, results };
}

function fixed(command, events, expected) {
  const results = (reply) => {
    if (reply instanceof ReplyError && events.length > 0) return events.map(() => reply);
    return reply === expected ? events.map(() => null) : undefined;
  };
  return { commands: [command], events, results };
}

function append(client, key = client.log()) {
  const token = client.token();
  return single(["APPEND", key.name, token], { kind: "append", ...key, token });
}

function get(client, key = client.log()) {
  return single(["GET", key.name], { kind: "read", ...key });
}

function mget(client) {
  const keys = client.some(() => (client.random.below(2) ? client.log() : client.register()));
  const events = keys.map((key) => ({ kind: "read", ...key }));
  return several([["MGET", ...keys.map((key) => key.name)]], events);
}

function mset(client) {
  const keys = new Map(client.some(() => client.register(client.id)).map((key) => [key.name, key]));
  const events = [...keys.values()].map((key) => ({ kind: "set", ...key, token: client.token() }));
  return fixed(["MSET", ...events.flatMap(({ name, token }) => [name, token])], events, "OK");
}

function multi(client) {
  const tag = client.random.below(2) ? client.tag() : undefined;
  const steps = client.some(() => client.random.pick([append, append, get])(client, client.log(tag)));
  const commands = [["MULTI"], ...steps.map((step) => step.commands[0]), ["EXEC"]];
  const events = steps.map((step) => step.events[0]);
  return { ...several(commands, events), interim: ["OK", ...steps.map(() => "QUEUED")] };
}

function script(client) {
  const tag = client.tag();
  const events = client.some(() => append(client, client.log(tag)).events[0]);
  const [names, tokens] = [events.map((event) => event.name), events.map((event) => event.token)];
  const head = client.random.below(2) ? ["EVAL", SCRIPT] : ["EVALSHA", SCRIPT_SHA];
  return several([[...head, events.length, ...names, ...tokens]], events);
}

/** A parcel is a list of one token, under a name of its own, which is later moved once. */
function put(client) {
  const token = client.token();
  const event = { kind: "put", ...client.key(client.tag(), `from:${token}`), token };
  client.parcels.push(event);
  return fixed(["RPUSH", event.name, token], [event], 1);
}

function move(client) {
  const at = client.parcels.findIndex((parcel) => parcel.outcome === "done" && parcel.database === client.database);
  if (at < 0) return put(client);
  const [{ database, tag, name, key, token }] = client.parcels.splice(at, 1);
  const to = client.key(client.random.pick(TAGS), `to:${token}`);
  const events = [{ kind: "move", database, tag, name, key, token, to }];
  const [command, moved] = client.random.pick([
    [["LMOVE", name, to.name, "LEFT", "RIGHT"], token],
    [["RENAMENX", name, to.name], 1],
  ]);
  const results = (reply) => {
    if (reply === null || reply.message === "ERR no such key") return ["missing"];
    return reply instanceof ReplyError ? [reply] : [reply === moved ? "moved" : undefined];
  };
  return { commands: [command], events, results };
}

function echo(client) {
  const token = client.token();
  return fixed(["ECHO", token], [], token);
}

function select(client) {
  client.database = client.random.pick(DATABASES);
  return fixed(["SELECT", client.database], [], "OK");
}

export const OPERATIONS = { append, get, mget, mset, multi, script, move, echo, select };

function weighted(weights) {
  return Object.entries(weights).flatMap(([name, weight]) => Array(weight).fill(name));
}

/** Most other commands wait for the client's earlier ones, so some clients send only those that stay in flight together. */
export const MIXES = [
  weighted({ append: 1, get: 1 }),
  weighted({ append: 10, get: 10, mget: 4, mset: 3, multi: 3, script: 3, move: 2, echo: 1, select: 1 }),
  weighted({ append: 1, get: 12, mget: 3 }),
  weighted({ append: 3, get: 2, mget: 1, mset: 1, multi: 3, script: 3 }),
];
