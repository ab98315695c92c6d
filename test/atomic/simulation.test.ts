import { expect, test } from "bun:test";
import { FULL } from "../support/differential.ts";
import { FAULTS } from "./simulation/faults.ts";
import { simulate } from "./simulation/schedule.ts";

const SEEDS_PER_TEST = 500;
const TESTS = FULL ? 20 : 2;

const seedsFrom = (first, count) => Array.from({ length: count }, (_, at) => first + at);

// `npm run simulate -- SEED` shows what happened in one.
for (const first of seedsFrom(0, TESTS).map((at) => 1 + at * SEEDS_PER_TEST)) {
  test(`every history is one that a standalone could have given, from seed ${first} on`, () => {
    const counts = {};
    const violations = seedsFrom(first, SEEDS_PER_TEST).flatMap((seed) =>
      simulate(seed, { counts }).map((text) => `seed ${seed}: ${text}`),
    );

    expect(violations).toEqual([]);
    const reached = ["recovery finished", "recovery dropped", "resumed", "fencing", "ordered read", "ASK", "MOVED"];
    expect(counts).toContainKeys([...Object.keys(FAULTS), ...reached, "done", "not run", "unknown"]);
  });
}

test("a seed always gives the same run", () => {
  const logOf = (seed) => {
    const lines = [];
    simulate(seed, { log: (line) => lines.push(line) });
    return lines;
  };

  for (const seed of seedsFrom(1, 20)) expect(logOf(seed)).toEqual(logOf(seed));
  expect(logOf(1)).not.toEqual(logOf(2));
});

test.each(["fencing", "recovery"])("without %s, some history is one that no standalone could have given", (without) => {
  const isWrong = (text) => /^(not serializable|twice|interleaved|trace):/.test(text);

  expect(seedsFrom(1, 5000).some((seed) => simulate(seed, { without }).some(isWrong))).toBe(true);
});

test.each([
  ["a gate that waits for a command does not hold it up after a rejoin", 23126],
  ["a call that was on its way during a join does not follow a redirect into a closed gate", 173639],
  ["a gate that closes while calls wait for their turn does not wait behind them", 208112],
  ["a record is found whose slot moves while a worker joins", 73184],
  ["and one whose old node is slow to answer", 160569],
  ["whoever finishes a commit does not number a round as one that was prepared before", 1598677],
  ["so a late clean-up of that round deletes no part that was decided", 1989289],
])("%s", (_, seed) => {
  expect(simulate(seed)).toEqual([]);
});
