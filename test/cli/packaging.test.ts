import { afterAll, beforeAll, expect, test } from "bun:test";
import { mkdirSync, readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { version } from "../../package.json";
import { freePort } from "../../src/cli/local/free-port.ts";
import { Sandbox } from "../../src/cli/local/sandbox.ts";
import { connect } from "../support/connection.ts";
import { FULL } from "../support/differential.ts";
import { Program, ROOT, run } from "../support/proxy.ts";
import { startStandalone } from "../support/servers.ts";
import { until } from "../support/until.ts";

const INSTALL_TIMEOUT = 240_000;

let backend;
beforeAll(async () => {
  backend = await startStandalone();
});
afterAll(() => backend.stop());

async function succeed(command, options) {
  const { status, stdout, log } = await run(command, options);
  expect(status, log).toBe(0);
  return stdout;
}

/** Runs `program` with nothing but Node on PATH, in a folder whose Bun settings would each break it. */
async function expectToServe(program, { emulator = [] } = {}) {
  await using sandbox = new Sandbox();
  const [cwd, bin] = ["work", "bin"].map((name) => join(sandbox.folder, name));
  await Bun.write(join(cwd, ".env"), "SLOTLESS_NOT_A_PARAMETER=1\n");
  await Bun.write(join(cwd, "bunfig.toml"), 'preload = ["./exit.js"]\n');
  await Bun.write(join(cwd, "exit.js"), "process.exit(42);\n");
  mkdirSync(bin);
  symlinkSync(Bun.which("node"), join(bin, "node"));
  const options = { cwd, env: { PATH: bin } };
  const command = [...emulator, program];

  expect(await succeed([...command, "--version"], options)).toBe(`${version}\n`);
  expect((await run(command, options)).status).toBe(2);
  // The kernel cannot execute an emulated program again, so that one goes on without the engine's option.
  if (emulator.length === 0) {
    const engine = await run(command, { cwd, env: { PATH: bin, BUN_JSC_dumpOptions: "1" } });
    expect(engine.stderr).toContain("codeBlockAgingLeaseMultiplier=");
  }

  const port = await freePort();
  await using proxy = new Program([...command, "--backend", backend.url, "--port", port, "--workers", 2], options);
  const connected = () => {
    if (!proxy.running) throw new Error(proxy.log);
    return connect({ port }).catch(() => undefined);
  };
  // Under an emulator on a busy machine, the start can take half a minute.
  using client = await until(connected, { timeout: 120_000 });
  await client.call("SET", "served-by", program);
  expect(await backend.call("GET", "served-by")).toBe(program);
  expect(await proxy.kill("SIGTERM")).toBe(0);
  await expect(connect({ port })).rejects.toThrow("ECONNREFUSED");
}

test("the compiled binary runs alone, and ignores the folder's .env and bunfig.toml", async () => {
  await using sandbox = new Sandbox();
  const binary = join(sandbox.folder, "slotless");
  await succeed(["npm", "run", "compile", "--", `--outfile=${binary}`], { cwd: ROOT });
  await expectToServe(binary);
});

test.if(FULL && process.arch === "x64")(
  "the binary for arm64 serves under qemu-user",
  async () => {
    await using sandbox = new Sandbox();
    const binary = join(sandbox.folder, "slotless");
    await succeed(["npm", "run", "compile:arm64", "--", `--outfile=${binary}`], { cwd: ROOT });
    await expectToServe(binary, { emulator: ["/usr/bin/qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] });
  },
  INSTALL_TIMEOUT,
);

test("the launcher finds its Bun, ignores the folder's settings and passes signals on", async () => {
  await expectToServe(join(ROOT, "src/launcher.js"));
});

test("the lock file names no registry, so it installs from any", () => {
  expect(readFileSync(join(ROOT, "package-lock.json"), "utf8")).not.toContain('"resolved"');
});

test.if(FULL).each(["--ignore-scripts=false", "--ignore-scripts"])(
  "the tarball installs globally with %s",
  async (scripts) => {
    await using sandbox = new Sandbox();
    const prefix = sandbox.folder;
    await succeed(["npm", "pack", "--pack-destination", prefix], { cwd: ROOT });
    const tarball = join(prefix, `slotless-${version}.tgz`);
    await succeed(["npm", "install", "--global", "--prefix", prefix, "--no-audit", scripts, tarball]);
    await expectToServe(join(prefix, "bin/slotless"));
  },
  INSTALL_TIMEOUT,
);

test.if(FULL)(
  "a git URL installs into a project, and globally",
  async () => {
    await using sandbox = new Sandbox();
    const [repository, project] = ["slotless.git", "project"].map((name) => join(sandbox.folder, name));
    // A repository of its own, so that the files under test are those on disk, committed or not.
    const git = ["git", "--git-dir", repository, "--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email="];
    await succeed(["git", "init", "--bare", repository]);
    await succeed([...git, "add", "--all"], { cwd: ROOT });
    await succeed([...git, "commit", "--no-verify", "--no-gpg-sign", "--message", "Snapshot"], { cwd: ROOT });
    await Bun.write(join(project, "package.json"), "{}");
    await succeed(["npm", "install", "--no-audit", `git+file://${repository}`], { cwd: project });
    await expectToServe(join(project, "node_modules/.bin/slotless"));

    // This fails with ENOENT if package.json has a script named build, prepare or install: npm then links its temporary clone.
    const prefix = join(sandbox.folder, "global");
    await succeed(["npm", "install", "-g", "--prefix", prefix, `git+file://${repository}`]);
    await expectToServe(join(prefix, "bin/slotless"));
  },
  INSTALL_TIMEOUT,
);
