// Mixed traffic with constant churn of clients, while each proxy's memory and descriptors are watched.
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { startProxy } from "../support/proxy.ts";
import { startCluster } from "../support/servers.ts";
import { until } from "../support/until.ts";
import { Random } from "./random.ts";
import { VISITS } from "./visits.ts";

const SEATS = 16;
const PAUSE_MS = 100;
const SAMPLES = 600;
/** A garbage-collected heap wanders by a few MB. */
const MOST_GROWTH_MB = 8;

function descriptors({ pid }) {
  return readdirSync(`/proc/${pid}/fd`).length;
}

function residentMb({ pid }) {
  return Number(/VmRSS:\s+(\d+)/.exec(readFileSync(`/proc/${pid}/status`, "latin1"))[1]) / 1024;
}

function median(values) {
  return values.toSorted((a, b) => a - b)[values.length >> 1];
}

/** The first two fifths are the warm-up, in which code is compiled and the heap finds its size. */
export function judge({ samples, idle }) {
  const fifth = (index, field) =>
    median(samples.slice((index * samples.length) / 5, ((index + 1) * samples.length) / 5).map((each) => each[field]));
  const [memory, open] = ["memory", "open"].map((field) => [0, 1, 2, 3, 4].map((index) => fifth(index, field)));
  const problems = [];
  if (memory[4] - memory[2] > MOST_GROWTH_MB) problems.push(`memory grew by ${(memory[4] - memory[2]).toFixed(1)} MB`);
  if (idle.after > idle.before) problems.push(`${idle.after - idle.before} descriptors leaked`);
  return { memory, open, problems };
}

async function visitFor(milliseconds, proxies, seed, onSample = () => {}) {
  const end = performance.now() + milliseconds;
  const timer = setInterval(onSample, milliseconds / SAMPLES);
  let visits = 0;
  const occupy = async (_, seat) => {
    const random = new Random(seed, "seat", seat);
    while (performance.now() < end) {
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
  await Promise.all(Array.from({ length: SEATS }, occupy)).finally(() => clearInterval(timer));
  return visits;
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
  await using cached = await startProxy(cluster, { workers: 2, query_cache_enabled: 1, query_cache_mode: 1 });
  await using splitting = await startProxy(cluster, { workers: 2, read_write_splitting: 1 });
  const proxies = [cached, splitting];
  // Shared links are opened on first use and then stay, so the baseline comes after some traffic.
  await visitFor(15_000, proxies, `${seed}-first`);
  const before = await Promise.all(proxies.map(idleDescriptors));

  const samples = proxies.map(() => []);
  const visits = await visitFor(1000 * seconds, proxies, seed, () => {
    for (const [at, proxy] of proxies.entries())
      samples[at].push({ memory: residentMb(proxy), open: descriptors(proxy) });
  });
  const after = await Promise.all(proxies.map(idleDescriptors));

  console.log(`seed ${seed}: ${visits} visits in ${seconds} s; medians of each fifth`);
  let passed = true;
  for (const [at, proxy] of proxies.entries()) {
    const { memory, open, problems } = judge({ samples: samples[at], idle: { before: before[at], after: after[at] } });
    if (/"level":"(error|fatal)"/.test(proxy.log)) problems.push(`it logged errors:\n${proxy.log}`);
    const [commands, connections] = [
      await proxy.metric("total_commands_processed"),
      await proxy.metric("connections_total"),
    ];
    console.log(`proxy with ${["the cache", "splitting"][at]}: ${commands} commands, ${connections} connections`);
    console.log(`  resident MB  ${memory.map((each) => each.toFixed(1)).join("  ")}`);
    console.log(`  descriptors  ${open.join("  ")}; idle ${before[at]} before, ${after[at]} after`);
    for (const problem of problems) console.log(`  FAILED: ${problem}`);
    passed &&= problems.length === 0;
  }
  return passed;
}
