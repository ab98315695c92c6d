#!/usr/bin/env node
// The package's command. It runs on Node, because the Bun that comes with the package is not on PATH.
import { spawn } from "node:child_process";
import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { constants } from "node:os";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

const packageFile = (path) => fileURLToPath(new URL(`../${path}`, import.meta.url));

/** Bun's install script moves the program out of the package for this platform. With scripts off it stays there. */
function findBun() {
  const manifest = createRequire(import.meta.url).resolve("bun/package.json");
  const platform = `@oven/bun-${process.platform}-${process.arch.replace("arm64", "aarch64")}`;
  const unmoved = [join(dirname(manifest), "node_modules"), join(dirname(manifest), "..")].flatMap((modules) =>
    [platform, `${platform}-musl`].map((name) => join(modules, name, "bin/bun")),
  );
  return unmoved.find(existsSync) ?? join(dirname(manifest), "bin/bun.exe");
}

// The current folder must not configure the proxy, or run code in it, through a .env or a bunfig.toml.
const isolation = ["--no-env-file", "--config=/dev/null", "--no-install"];
const bun = spawn(findBun(), [...isolation, "--no-orphans", packageFile("src/main.ts"), ...process.argv.slice(2)], {
  stdio: "inherit",
});

for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, () => bun.kill(signal));
bun.on("error", (error) => {
  console.error(`slotless: cannot start Bun (${error.message}): install the package again`);
  process.exit(1);
});
bun.on("exit", (status, signal) => process.exit(status ?? 128 + constants.signals[signal]));
