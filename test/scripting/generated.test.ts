// SEED picks other programs, and PROGRAMS says how many each backend runs. A failing one is cut down to few statements.
import { expect, test } from "bun:test";
import fc from "fast-check";
import { backends, FULL, startPair } from "../support/differential.ts";
import { PINS, runTrial } from "./generated-trials.ts";

const PROGRAMS = Number(process.env.PROGRAMS ?? (FULL ? 50 : 6));
const seeds = fc.noShrink(fc.noBias(fc.nat()));
const statements = fc.array(seeds, { minLength: 1, maxLength: 10 });

/** Where databases are prefixes on a standalone, a script is refused these. */
const WIDE = ["databases", "wholeDatabase", "patterns", "listings"];

const setups = backends.flatMap((backend) =>
  backend.cluster
    ? [
        { name: backend.name, backend },
        { name: `${backend.name} with pins and two workers`, backend, parameters: { ...PINS, workers: 2 } },
      ]
    : [
        // There SORT's patterns go to the server as they are, and miss the keys that start with the marker.
        { name: backend.name, backend, without: ["patterns"] },
        { name: `${backend.name} with one database`, backend, options: { args: ["--databases", 1] }, without: WIDE },
      ],
);

test.each(setups)(
  "generated programs give a standalone's replies and data on $name",
  async ({ name, backend, parameters, options, without = [] }) => {
    await using pair = await startPair(backend, parameters, options);
    const replies: string[] = [];
    const property = fc.asyncProperty(seeds, statements, async (seed, statementSeeds) => {
      replies.push(...(await runTrial(pair, { seed, statementSeeds, without })));
    });
    const seed = Bun.hash.xxHash32(`${process.env.SEED ?? 1} ${name}`);
    await fc.assert(property, { seed, numRuns: PROGRAMS, includeErrorInReport: true });

    // Programs that failed at once on both sides would prove nothing.
    expect(replies.filter((reply) => /^-(ERR Error compiling|NOSCRIPT|ERR Function not found)/.test(reply))).toEqual(
      [],
    );
    expect(replies.filter((reply) => reply[0] === "*").length).toBeGreaterThan(replies.length / 2);
  },
  Math.max(60_000, PROGRAMS * 3000),
);
