// npm run chaos: see docs/fault-testing.md.
import { randomInt } from "node:crypto";
import { InvalidArgumentError, program } from "commander";
import { describe } from "./checker.ts";
import { runRound } from "./round.ts";

function positive(text) {
  if (!/^[1-9]\d*$/.test(text)) throw new InvalidArgumentError("It must be a positive integer.");
  return Number(text);
}

function summarize({ history: { events, crashes }, faults, violations, excused }) {
  const count = (outcome) => events.filter((event) => event.outcome === outcome).length;
  const exposed = crashes.reduce((sum, { from, to }) => sum + to - from, 0);
  return (
    `${events.length} reads and writes (${count("not run")} not run, ${count("unknown")} unknown), ${faults.length} faults, ` +
    `${excused} writes dropped by ${crashes.length} crashes within ${Math.round(exposed)} ms, ${violations.length} violations`
  );
}

/** The first violation of each rule, with the faults that came just before it. */
function explain({ violations, faults }) {
  for (const [first, ...others] of Map.groupBy(violations, ({ rule }) => rule).values()) {
    console.log(`\n${describe(first)}`);
    const at = Math.max(...first.requests.map((request) => request.answeredAt ?? request.sentAt));
    for (const fault of faults.filter((fault) => fault.at <= at).slice(-6)) {
      console.log(`  fault at ${fault.at.toFixed(1)} ms: ${fault.text}`);
    }
    if (others.length > 0) console.log(`  and ${others.length} more of this kind`);
  }
}

const options = program
  .name("npm run chaos --")
  .description("Checks what clients are told while the cluster and the proxies fail")
  .option("--seed <n>", "the first round's seed (default: random)", positive)
  .option("--rounds <n>", "rounds, each with a fresh cluster and the next seed", positive, 1)
  .option("--seconds <n>", "the least time under faults in a round, which always plays every fault", positive, 30)
  .option("--soak [seconds]", "watch memory and sockets under mixed traffic instead", positive)
  .parse()
  .opts();
const firstSeed = options.seed ?? randomInt(1, 1_000_000);

if (options.soak) {
  const { soak } = await import("./soak.ts");
  process.exitCode = (await soak({ seed: firstSeed, seconds: options.soak === true ? 600 : options.soak })) ? 0 : 1;
} else {
  for (let seed = firstSeed; seed < firstSeed + options.rounds; seed++) {
    const result = await runRound({ seed, seconds: options.seconds });
    console.log(`seed ${seed}: ${summarize(result)}`);
    if (result.violations.length === 0) continue;
    explain(result);
    console.log(`\nTo play the same faults again: npm run chaos -- --seed ${seed}`);
    process.exitCode = 1;
  }
}
