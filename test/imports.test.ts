import { expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { dirname, join } from "node:path";

const SOURCE = join(import.meta.dir, "../src");
/** The way a request goes. A layer may import those after it, and any leaf. */
const LAYERS = ["main.ts", "cli", "client", "commands", "cache", "keyspace", "backend", "sockets", "resp"];
const LEAVES = ["config", "metrics", "threads"];

const layerOf = (path) => path.split("/")[0];
const files = [...new Bun.Glob("**/*.ts").scanSync(SOURCE)];
// Bun's own scanner leaves out imports of types, and those tie layers together just as well.
const imports = files.flatMap((file) =>
  [...readFileSync(join(SOURCE, file), "utf8").matchAll(/\b(?:from |import |import\()"(\.[^"]+)"/g)].map(
    ([, path]) => ({ file, target: join(dirname(file), path) }),
  ),
);

function isAllowed({ file, target }) {
  const [from, to] = [layerOf(file), layerOf(target)];
  if (from === to || target === "../package.json" || LEAVES.includes(to)) return true;
  return LAYERS.includes(from) && LAYERS.indexOf(to) > LAYERS.indexOf(from);
}

test("every source file belongs to a layer", () => {
  expect(files.filter((file) => ![...LAYERS, ...LEAVES].includes(layerOf(file)))).toEqual([]);
});

test("imports go the way a request goes, and never back", () => {
  expect(imports.length).toBeGreaterThan(files.length);
  expect(imports.filter((entry) => !isAllowed(entry))).toEqual([]);
});
