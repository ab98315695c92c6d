import { ReplyError } from "./connection.ts";
import { until } from "./until.ts";

/**
 * Sends `commands` over and over, with two pipelines always in flight, from before `disturb` starts until some rounds
 * after it has ended. Gives each pipeline's replies, in order.
 */
export async function underLoad(proxy, commands, disturb, options = {}) {
  using client = await proxy.connect(options);
  const rounds = [];
  let running = true;
  const load = (async () => {
    let previous = client.pipeline(commands);
    while (running) {
      const next = client.pipeline(commands);
      rounds.push(await previous);
      previous = next;
      // The servers need the cores too.
      await Bun.sleep(1);
    }
    rounds.push(await previous);
  })();
  const moreRounds = () => {
    const wanted = rounds.length + 5;
    return Promise.race([load, until(() => rounds.length >= wanted)]);
  };
  try {
    await moreRounds();
    await disturb();
    await moreRounds();
  } finally {
    running = false;
    await load;
  }
  return rounds;
}

/** The replies to a stream of INCRs of `key` around `disturb`. */
export async function increments(proxy, key, disturb, options) {
  return (await underLoad(proxy, Array(20).fill(["INCR", key]), disturb, options)).flat();
}

/** The first few replies that do not follow the one before, which a lost, repeated or overtaken INCR causes. */
export function breaksIn(counts) {
  const breaks = counts.flatMap((count, i) =>
    i === 0 || count === counts[i - 1] + 1 ? [] : `${counts[i - 1]}, ${count}`,
  );
  return breaks.slice(0, 5);
}

export const isError = (reply) => reply instanceof ReplyError;
export const errorsIn = (replies) => [...new Set(replies.filter(isError).map(({ message }) => message))];

/** How many times each node ran `command` during `work`. */
export async function countCalls(nodes, command, work) {
  const count = () => Promise.all(nodes.map((node) => node.calls(command)));
  const before = await count();
  await work();
  return (await count()).map((calls, i) => calls - before[i]);
}

/** Waits until every one of `nodes` serves this client's reads of `key`. */
export function readsReach(nodes, client, key) {
  const reads = () => client.pipeline(Array(40).fill(["GET", key]));
  return until(async () => !(await countCalls(nodes, "get", reads)).includes(0), { what: "reads to reach each node" });
}
