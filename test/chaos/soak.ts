// Mixed traffic with constant churn of clients, while each proxy's memory and descriptors are watched.
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { startProxy } from "../support/proxy.ts";
import { startCluster } from "../support/servers.ts";
import { until } from "../support/until.ts";
import { Random } from "./random.ts";
import { VISITS } from "./visits.ts";

/** Memory grows until rare paths have run often enough to be compiled, which a light load drags out for half an hour. */
const SEATS = 48;
const PAUSE_MS = 10;
const WORKERS = 2;
const PERIODS = 10;
/** These come first, and are shown but not judged. */
const WARM_UP_PERIODS = 5;
const MB = 1024 * 1024;
const MOST_GROWTH_MB = { heap: 2, pages: 1.5, running: 4 };
const LABELS = {
  running: "resident MB, median",
  heap: "heap MB, collected",
  pages: "small blocks' pages MB",
  open: "descriptors, median",
};

function descriptors({ pid }) {
  return readdirSync(`/proc/${pid}/fd`).length;
}

function residentMb({ pid }) {
  return Number(/VmRSS:\s+(\d+)/.exec(readFileSync(`/proc/${pid}/status`, "latin1"))[1]) / 1024;
}

function median(values) {
  return values.toSorted((a, b) => a - b)[values.length >> 1];
}

/** Of the periods after the warm-up, the later half is compared with the earlier. */
export function judge({ periods, idle }) {
  const problems = [];
  for (const [field, limit] of Object.entries(MOST_GROWTH_MB)) {
    const values = periods.slice(WARM_UP_PERIODS).map((period) => period[field]);
    const growth = median(values.slice(PERIODS / 2)) - median(values.slice(0, PERIODS / 2));
    if (growth > limit) problems.push(`${LABELS[field]}: grew by ${growth.toFixed(1)}`);
  }
  if (idle.after > idle.before) problems.push(`${idle.after - idle.before} descriptors leaked`);
  return problems;
}

async function collectedMb(proxy) {
  proxy.stdout = "";
  proxy.signal("SIGUSR2");
  await until(() => proxy.stdout.split("\n").length > WORKERS + 1);
  const threads = Bun.JSONL.parse(proxy.stdout);
  const total = (field) => threads.reduce((sum, thread) => sum + thread[field], 0) / MB;
  return { heap: total("heap"), pages: total("pages") };
}

/** Samples a proxy under load, and gives the figures of each period. */
async function watch(proxy, milliseconds) {
  const start = performance.now();
  const periods = [];
  while (periods.length < WARM_UP_PERIODS + PERIODS) {
    const [running, open] = [[], []];
    do {
      running.push(residentMb(proxy));
      open.push(descriptors(proxy));
      await Bun.sleep(250);
    } while (performance.now() < start + (milliseconds * (periods.length + 1)) / PERIODS);
    periods.push({ running: median(running), open: median(open), ...(await collectedMb(proxy)) });
  }
  return periods;
}

/** Visits the proxies until `work` is done, and gives its result. */
async function underVisits(proxies, seed, work) {
  let done = false;
  let visits = 0;
  const occupy = async (_, seat) => {
    const random = new Random(seed, "seat", seat);
    while (!done) {
      const [proxy, other] = random.shuffled(proxies);
      const options = { db: random.pick([0, 0, 3]), protocol: random.between(2, 3) };
      using client = await proxy.connect(options);
      // Names that never recur show whatever is kept for each key, channel or script.
      const name = `${seed}:${visits++}`;
      await random.pick(VISITS)({ client, name, random, options, connectOther: () => other.connect(options) });
      client.close();
      await Bun.sleep(random.below(2 * PAUSE_MS));
    }
  };
  const [result] = await Promise.all([work.finally(() => (done = true)), ...Array.from({ length: SEATS }, occupy)]);
  return result;
}

/** The count once every client has gone and the pools have let their spare links go. */
async function idleDescriptors(proxy) {
  await until(
    async () => {
      const shards = (await proxy.call("INFO", "proxy")).match(/pooled_links=\d+/g);
      assert.ok(shards, "INFO has no pooled_links");
      return shards.every((field) => field.endsWith("=0"));
    },
    { timeout: 60_000, interval: 500, what: "the proxy's spare links to close" },
  );
  await Bun.sleep(2000);
  return descriptors(proxy);
}

export async function soak({ seed, seconds }) {
  await using cluster = await startCluster({ replicas: 1 });
  const command = [process.execPath, join(import.meta.dir, "collecting-proxy.ts")];
  const start = (parameters) => startProxy(cluster, { workers: WORKERS, ...parameters }, { command });
  await using cached = await start({ query_cache_enabled: 1, query_cache_mode: 1 });
  await using splitting = await start({ read_write_splitting: 1 });
  const proxies = [cached, splitting];
  // Shared links are opened on first use and then stay, so the baseline comes after some traffic.
  await underVisits(proxies, `${seed}-first`, Bun.sleep(15_000));
  const before = await Promise.all(proxies.map(idleDescriptors));
  const periods = await underVisits(proxies, seed, Promise.all(proxies.map((proxy) => watch(proxy, 1000 * seconds))));
  const after = await Promise.all(proxies.map(idleDescriptors));

  console.log(`seed ${seed}: ${seconds} s in ${PERIODS} periods, after ${WARM_UP_PERIODS} to warm up`);
  let passed = true;
  for (const [at, proxy] of proxies.entries()) {
    const problems = judge({ periods: periods[at], idle: { before: before[at], after: after[at] } });
    if (/"level":"(error|fatal)"/.test(proxy.log)) problems.push(`it logged errors:\n${proxy.log}`);
    console.log(`proxy with ${["the cache", "splitting"][at]}: ${await proxy.metric("connections_total")} connections`);
    for (const [field, label] of Object.entries(LABELS)) {
      const figures = periods[at].map((period) => period[field].toFixed(field === "open" ? 0 : 1).padStart(7));
      console.log(`  ${label.padEnd(22)}${figures.join("")}`);
    }
    console.log(`  descriptors when idle: ${before[at]} before, ${after[at]} after`);
    for (const problem of problems) console.log(`  FAILED: ${problem}`);
    passed &&= problems.length === 0;
  }
  console.log(`the backend ran ${await cached.metric("total_commands_processed")} commands`);
  return passed;
}
