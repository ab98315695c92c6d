// One seed: a fresh cluster, traffic under faults, and the verdict.
import { until } from "../support/until.ts";
import { check } from "./checker.ts";
import { DECKS, MODES } from "./faults.ts";
import { Random } from "./random.ts";
import { Rig } from "./rig.ts";
import { Traffic } from "./traffic.ts";

/** Plays the whole deck once, and goes on until `enough()`. */
async function play(deck, context, enough) {
  for (let pass = 0; ; pass++) {
    for (const fault of context.random.shuffled(deck)) {
      if (pass > 0 && enough()) return;
      await Bun.sleep(context.random.between(100, 400));
      await fault(context);
    }
  }
}

/** Interrupted moves are finished in the background, so their keys are read again until all are in place. */
async function settledVerdict(traffic, proxy) {
  const deadline = performance.now() + 30_000;
  await traffic.readBack(proxy);
  const isInterrupted = (event) => event.kind === "move" && event.outcome === "unknown";
  const interrupted = new Set(traffic.history.events.filter(isInterrupted).map((event) => event.request));
  for (;;) {
    const verdict = check(traffic.history);
    const waiting = verdict.violations.some(({ requests }) => requests.some((request) => interrupted.has(request)));
    if (!waiting || performance.now() > deadline) return verdict;
    await Bun.sleep(1000);
    await traffic.readBack(proxy, isInterrupted);
  }
}

export async function runRound({ seed, seconds, clients = 16, pauseMs = 20 }) {
  await using rig = new Rig();
  await rig.start(new Random(seed, "modes").shuffled(MODES).slice(0, 2));
  const traffic = new Traffic({ seed, clients, pauseMs, proxyFor: (seat) => rig.proxies[seat % 2] });
  const { history, tally } = traffic;
  const faults = [];
  const note = (text) => faults.push({ at: performance.now(), text });
  const context = (name) => ({ rig, history, note, elected: new Set(), random: new Random(seed, name) });

  const end = performance.now() + 1000 * seconds;
  let over = false;
  try {
    await Promise.all([
      play(DECKS[0], context("nodes"), () => performance.now() > end).finally(() => (over = true)),
      play(DECKS[1], context("links"), () => over),
    ]);
    // A proxy that refused everything would break no rule, so each client must be served again.
    const healedAt = history.events.length;
    const served = () => history.events.slice(healedAt).filter((event) => event.outcome === "done");
    await until(() => new Set(served().map(({ request, tag }) => `${request.proxy} ${tag}`)).size === 12, {
      what: "both proxies to serve every slot again",
      interval: 100,
    });
  } catch (cause) {
    const recent = faults.slice(-6).map(({ text }) => text);
    throw new Error(`seed ${seed}: ${cause.message}\nafter: ${recent.join("; ")}`, { cause });
  } finally {
    await traffic.stop();
  }

  for (const relay of rig.relays.values()) relay.cutMidReply("no reply holds this");
  const { violations, excused } = await settledVerdict(traffic, await rig.startProxy(MODES[0]));
  for (const [name, count] of Object.entries(tally)) {
    if (count === 0) violations.push({ rule: "never served", text: `no ${name} succeeded`, requests: [] });
  }
  for (const { id, log } of rig.started) {
    const line = log.split("\n").find((line) => /"level":"(error|fatal)"/.test(line));
    if (line) violations.push({ rule: "error in the log", text: `proxy ${id}: ${line}`, requests: [] });
  }
  return { history, faults, violations, excused };
}
