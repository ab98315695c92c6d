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

// Each fails without the rule that it names. A change to the simulation changes what a seed does.
test.each([
  ["a gate that waits for a command does not hold it up after a rejoin", 91, ["gate link lost"], ["steps", "passing"]],
  [
    "a lost member's record is found after its slot has moved",
    13852,
    ["worker killed", "slot moved", "delay"],
    undefined,
  ],
  ["a commit that is prepared again keeps its decider", 2408, ["worker killed"], ["multi"]],
  ["whoever finishes a commit clears the homes that no decision names", 35, ["slot moved", "worker killed"], ["steps"]],
])("%s", (_, seed, faults, kinds) => {
  expect(simulate(seed, { faults, kinds })).toEqual([]);
});
