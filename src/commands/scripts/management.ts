// SCRIPT and FUNCTION, other than calls.
import { PrivateLink } from "../../backend/private-link.ts";
import { FUNCTION_PREFIX, unwrapCall, unwrapLibrary } from "../../keyspace/script-wrapper.ts";
import type { Argument } from "../../resp/frame.ts";
import { aggregate, array, bulk, integer, orThrow } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import { askEveryShard, askShard, pairsOf, reachableReplicas, shardsWithData } from "../every-shard.ts";
import { passThrough } from "../forward.ts";
import type { Invocation } from "../invocation.ts";
import { isWord } from "../key-positions.ts";
import { Access, alone, type Plan, type Policies, type Policy, refuse } from "../policy.ts";
import { librariesOf } from "./libraries.ts";
import { noScript } from "./running.ts";
import { isConfined, scriptsOf } from "./script-cache.ts";
import { compileErrorOf, isCompileError } from "./script-run.ts";
import { wrapperOf } from "./wrapper.ts";

type Run = (invocation: Invocation) => Promise<Reply>;

async function loadScript({ proxy, args }: Invocation): Promise<Reply> {
  const { backend } = proxy;
  const script = scriptsOf(proxy).of(args[2]);
  // One node judges it. The others get its text with their first call.
  const reply = await backend.callShard(backend.anyShard(), ["SCRIPT", "LOAD", script.sent]);
  if (reply.isError) return isCompileError(reply) ? compileErrorOf(proxy, script, reply) : reply;
  await scriptsOf(proxy).share(script);
  return bulk(script.sha);
}

/** The EVALSHAs behind it in the transaction are planned before it runs, and must find its text. */
function loadScriptInTransaction(invocation: Invocation): Plan {
  const scripts = scriptsOf(invocation.proxy);
  const script = scripts.of(invocation.args[2]);
  script.valid = true;
  return {
    parts: [],
    async merge() {
      const reply = await loadScript(invocation);
      if (reply.isError) scripts.forget(script);
      return reply;
    },
  };
}

async function scriptsExist({ proxy, args, session }: Invocation): Promise<Reply> {
  const { backend, mapping } = proxy;
  const scripts = scriptsOf(proxy);
  const shas = args.slice(2);
  const nodeCounts = mapping.transparent && !isConfined(session);
  const onNode = nodeCounts ? (await askShard(backend, backend.anyShard(), args)).elements() : [];
  await scripts.learn(shas.filter((_, at) => onNode[at]?.integer !== 1));
  return array(shas.map((sha, at) => onNode[at]?.integer || Number(scripts.find(sha) !== undefined)));
}

async function showScript({ proxy, args }: Invocation): Promise<Reply> {
  const { backend, mapping } = proxy;
  await scriptsOf(proxy).learn([args[2]]);
  const script = scriptsOf(proxy).find(args[2]);
  if (script !== undefined) return bulk(script.text);
  return mapping.transparent ? backend.callShard(backend.anyShard(), args) : noScript(proxy);
}

async function flushScripts({ proxy, args }: Invocation): Promise<Reply> {
  const [reply] = await askEveryShard(proxy.backend, args);
  await Promise.all([
    scriptsOf(proxy).flush(),
    ...reachableReplicas(proxy.backend).map((node) => proxy.backend.callNode(node, args)),
  ]);
  return reply;
}

function flushScriptsInTransaction(invocation: Invocation): Plan | null {
  const plan = passThrough(invocation);
  const merge = async ([reply]: Reply[]): Promise<Reply> => {
    if (!reply.isError) await scriptsOf(invocation.proxy).flush();
    return reply;
  };
  return plan && { parts: plan.parts, merge };
}

/** Over links of their own, since the shared ones may be waiting behind a script. */
function askBusyNodes({ proxy: { backend }, args, protocol }: Invocation): Promise<Reply>[] {
  return [...backend.shards.map((shard) => shard.primary), ...reachableReplicas(backend)].map(async (node) => {
    const link = new PrivateLink(backend, node, { protocol });
    const reply = await link.call(args);
    link.close();
    return reply;
  });
}

async function kill(invocation: Invocation): Promise<Reply> {
  const pending = askBusyNodes(invocation);
  const killed = await Promise.any(pending.map(async (reply) => orThrow(await reply))).catch(() => null);
  if (killed !== null) return killed;
  const replies = await Promise.all(pending);
  const starting = (start: RegExp): Reply | undefined => replies.find((reply) => start.test(reply.text));
  return starting(/^(UNKILLABLE|BUSY) /) ?? starting(/^ERR /) ?? replies[0];
}

/** Gives each field of a map the value that `change` returns for it, if any. */
function withFields(reply: Reply, change: (name: string, value: Reply) => Reply | null): Reply {
  return aggregate(
    reply.type,
    pairsOf(reply).flatMap(([name, value]) => [name, change(name.text, value) ?? value]),
  );
}

function fieldOf(reply: Reply, name: string): Reply | undefined {
  return pairsOf(reply).find(([field]) => field.text === name)?.[1];
}

function asLoaded(library: Reply): Reply {
  return withFields(library, (name, value) => {
    if (name === "library_code") return bulk(unwrapLibrary(value.text));
    if (name !== "functions") return null;
    return array(value.elements().filter((entry) => !fieldOf(entry, "name")?.text.startsWith(FUNCTION_PREFIX)));
  });
}

async function listFunctions({ proxy, args, protocol }: Invocation): Promise<Reply> {
  const byName = new Map<string | undefined, Reply>();
  for (const reply of await askEveryShard(proxy.backend, args, { protocol })) {
    for (const library of reply.elements()) byName.getOrInsert(fieldOf(library, "library_name")?.text, library);
  }
  return array([...byName.values()].map(asLoaded));
}

async function functionStats(invocation: Invocation): Promise<Reply> {
  const replies = await Promise.all(askBusyNodes(invocation));
  const running = replies.find((reply) => fieldOf(reply, "running_script")?.isAggregate);
  const reply = orThrow(running ?? replies[0]);
  if (invocation.proxy.mapping.transparent) return reply;
  return withFields(reply, (name, value) => {
    if (name !== "engines") return value.isAggregate ? withFields(value, asCalled) : null;
    const halved = (count: string, value: Reply): Reply | null =>
      count === "functions_count" ? integer(Math.ceil(value.integer / 2)) : null;
    return withFields(value, (_, counts) => withFields(counts, halved));
  });
}

/** The running function without the wrapper's name for it, its guard keys and its mapping. */
function asCalled(name: string, value: Reply): Reply | null {
  if (name === "name") return bulk(value.text.replace(FUNCTION_PREFIX, ""));
  return name === "command" ? array(unwrapCall(value.value() as string[])) : null;
}

/** The first shard judges the change, and the rest then follow whatever they hold. */
async function changeLibraries({ proxy }: Invocation, first: Argument[], rest: Argument[]): Promise<Reply> {
  const { backend } = proxy;
  const [judge, ...others] = shardsWithData(backend);
  const down = [judge, ...others].find((shard) => shard.primary.downSince !== 0);
  if (down !== undefined) return down.primary.downError();
  const reply = await askShard(backend, judge, first, {});
  await Promise.all(others.map((shard) => askShard(backend, shard, rest, {})));
  return reply;
}

function loadLibrary(invocation: Invocation): Promise<Reply> {
  const { args, proxy } = invocation;
  const wrapped = wrapperOf(proxy).library(args[args.length - 1]);
  return changeLibraries(invocation, args.with(-1, wrapped), ["FUNCTION", "LOAD", "REPLACE", wrapped]);
}

async function restoreLibraries(invocation: Invocation): Promise<Reply> {
  const { args, proxy } = invocation;
  const policy = isWord(args[3], "flush") ? "FLUSH" : "REPLACE";
  const reply = await changeLibraries(invocation, args, [...args.slice(0, 3), policy]);
  if (!reply.isError) await librariesOf(proxy).spread();
  return reply;
}

/** All at once: a library that stays on one shard for long is copied back to the others. */
async function removeLibraries({ proxy: { backend }, args }: Invocation): Promise<Reply> {
  const shards = shardsWithData(backend);
  const down = shards.find((shard) => shard.primary.downSince !== 0);
  if (down !== undefined) return down.primary.downError();
  const replies = await Promise.all(shards.map((shard) => backend.callShard(shard, args)));
  const failure = replies.find((reply) => reply.isError && reply.text !== "ERR Library not found");
  return failure ?? replies.find((reply) => !reply.isError) ?? replies[0];
}

async function dumpLibraries({ proxy, args }: Invocation): Promise<Reply> {
  await librariesOf(proxy).spread();
  return askShard(proxy.backend, proxy.backend.anyShard(), args);
}

/** It goes to a transparent backend as it is. */
function onEveryShard(run: Run, traits: Partial<Policy> = {}): Policy {
  return alone(run, { plan: passThrough, ...traits });
}

const CHANGES: Partial<Policy> = { class: "per slot", note: "it reaches the shards one by one, and none may be down" };

export const managementPolicies: Policies = {
  "script|load": alone(loadScript, { planInTransaction: loadScriptInTransaction }),
  "script|exists": alone(scriptsExist),
  "script|show": alone(showScript),
  "script|flush": alone(flushScripts, { access: Access.write, planInTransaction: flushScriptsInTransaction }),
  "script|kill": alone(kill, { access: Access.write }),
  "script|debug": refuse("a debugging session would take over a connection that other clients share"),
  "function|load": onEveryShard(loadLibrary, CHANGES),
  "function|restore": onEveryShard(restoreLibraries, CHANGES),
  "function|delete": onEveryShard(removeLibraries, CHANGES),
  "function|flush": onEveryShard(removeLibraries, CHANGES),
  "function|list": onEveryShard(listFunctions),
  "function|dump": onEveryShard(dumpLibraries, { note: "on a cluster the libraries in the payload are wrapped" }),
  "function|stats": alone(functionStats),
  "function|kill": alone(kill, { access: Access.write }),
};
