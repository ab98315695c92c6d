// Installs what a checkout lacks: the npm packages and, given the argument "server", a Redis to run against.
// It runs on plain Node, before any package is there.
import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdirSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { delimiter, dirname, join, resolve } from "node:path";

const OLDEST_SERVER = 7;
/** The npm scripts put its bin folder first on PATH. */
const PREFIX = resolve(".servers/default");
const SERVER = join(PREFIX, "bin/redis-server");

const readJson = (path) => JSON.parse(readFileSync(path, "utf8"));

function fail(message) {
  console.error(`slotless: ${message}`);
  process.exit(1);
}

function which(name) {
  const paths = (process.env.PATH ?? "").split(delimiter).map((folder) => join(folder, name));
  return paths.find(existsSync);
}

let child;
let interrupted = false;
for (const signal of ["SIGINT", "SIGTERM"]) {
  process.on(signal, () => {
    interrupted = true;
    child?.kill(signal);
  });
}

async function succeeds(program, ...args) {
  console.error(`Setting up: ${program} ${args.join(" ")}`);
  child = spawn(program, args, { stdio: ["ignore", process.stderr, process.stderr] });
  const [status] = await once(child, "exit").catch(() => []);
  if (interrupted) fail("set-up was interrupted");
  return status === 0;
}

function hasPackages() {
  const { dependencies, devDependencies } = readJson("package.json");
  const installed = Object.keys({ ...dependencies, ...devDependencies }).every((name) => {
    const folder = `node_modules/${name}`;
    const locked = readJson("package-lock.json").packages[folder]?.version;
    return existsSync(`${folder}/package.json`) && readJson(`${folder}/package.json`).version === locked;
  });
  return installed && spawnSync("node_modules/.bin/bun", ["--version"]).status === 0;
}

function isUsable(server) {
  const banner = server && spawnSync(server, ["--version"], { encoding: "utf8" }).stdout;
  return Number(banner?.match(/ v=(\d+)\./)?.[1]) >= OLDEST_SERVER;
}

/** Makes `server` the one that the npm scripts find, if it will do. */
function adopt(server) {
  if (!server) return false;
  mkdirSync(dirname(SERVER), { recursive: true });
  rmSync(SERVER, { force: true });
  symlinkSync(resolve(server), SERVER);
  if (isUsable(SERVER)) return true;
  rmSync(SERVER);
  return false;
}

async function installFromCondaForge() {
  const conda = ["micromamba", "mamba", "conda"].find(which);
  if (!conda) return false;
  rmSync(PREFIX, { recursive: true, force: true });
  const channel = ["--override-channels", "-c", "conda-forge"];
  // The release whose wording the proxy's own replies follow, so that no test is skipped.
  return (await succeeds(conda, "create", "-qy", "-p", PREFIX, ...channel, "redis-server=7.0")) && isUsable(SERVER);
}

async function installFromSystem() {
  const asRoot = (...command) => (process.getuid() === 0 ? succeeds(...command) : succeeds("sudo", ...command));
  if (which("apt-get")) {
    await asRoot("apt-get", "update", "-qq");
    // The redis-server package would start a service. Its program is only a link to this one, which goes by its name.
    return (await asRoot("apt-get", "install", "-qqy", "redis-tools")) && adopt(which("redis-check-rdb"));
  }
  const commands = [
    "dnf install -y valkey",
    "apk add redis",
    "pacman -S --noconfirm valkey",
    "zypper -n install redis",
  ];
  const command = commands.map((text) => text.split(" ")).find(([manager]) => which(manager));
  return command !== undefined && (await asRoot(...command)) && hasServer();
}

function hasServer() {
  if (isUsable(SERVER) || isUsable(which("redis-server"))) return true;
  return adopt(which("valkey-server"));
}

if (!hasPackages() && !(await succeeds("npm", "ci", "--include=dev", "--no-audit", "--no-fund", "--loglevel=error"))) {
  fail("could not install the npm packages: see npm's error above");
}

if (process.argv[2] === "server") {
  const named = process.env.REDIS_SERVER;
  if (named && !isUsable(named)) {
    fail(`REDIS_SERVER is ${JSON.stringify(named)}, which does not run as Redis or Valkey ${OLDEST_SERVER} or later`);
  }
  if (!named && !hasServer() && !(await installFromCondaForge()) && !(await installFromSystem())) {
    fail(
      `this needs redis-server or valkey-server ${OLDEST_SERVER} or later, and could not install one: ` +
        "put it on PATH, or name it in REDIS_SERVER",
    );
  }
}
