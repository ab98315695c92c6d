// `slotless top`: a live view of a running proxy, which it reads like any client.
import { styleText } from "node:util";
import { Connection } from "../backend/control/connection.ts";
import { addressOf } from "../backend/topology.ts";
import { parseUrl } from "../config/backend-url.ts";
import { ConfigError } from "../config/config-error.ts";
import { readText } from "../config/read-text.ts";
import { escapeControls } from "../metrics/log.ts";
import { type Sample, takeSample } from "./top-sample.ts";
import { type Line, view } from "./top-view.ts";

const PERIOD_MS = 1000;
const SILENCE_MS = 3000;
const ENTER_SCREEN = "\x1b[?1049h\x1b[?25l";
const LEAVE_SCREEN = "\x1b[?25h\x1b[?1049l";
const HOME = "\x1b[H";
const CLEAR_LINE = "\x1b[2K";
const CLEAR_BELOW = "\x1b[J";
/** In raw mode, Ctrl-C and Ctrl-D arrive as text. */
const QUIT_KEYS = ["q", "Q", "\x03", "\x04"];

export interface TopOptions {
  once: boolean;
  cacert?: string;
  cert?: string;
  key?: string;
}

function connect(url: string, { cacert, cert, key }: TopOptions): { proxy: Connection; address: string } {
  const { seeds, sentinelName, username, password, tls } = parseUrl(url, "the proxy's URL");
  if (sentinelName !== null) throw new ConfigError("top watches one proxy: name it as redis://host:port");
  if (!tls && (cacert ?? cert ?? key) !== undefined) throw new ConfigError("certificates need a rediss:// URL");
  if ((cert === undefined) !== (key === undefined)) throw new ConfigError("--cert and --key go together");
  const pem = { ca: cacert && readText(cacert, "--cacert"), cert: cert && readText(cert, "--cert") };
  const access = {
    username,
    password: password || process.env.REDISCLI_AUTH,
    tls: tls ? { ...pem, key: key && readText(key, "--key") } : undefined,
  };
  return { proxy: new Connection(seeds[0], access, SILENCE_MS), address: addressOf(seeds[0]) };
}

async function read(proxy: Connection, address: string): Promise<Sample> {
  const sample = await takeSample(proxy).catch(({ message }: Error) => {
    const hint = message.startsWith("NOAUTH") ? " Give the password in the URL, or in REDISCLI_AUTH." : "";
    throw new Error(`cannot read ${address}: ${message}${hint}`);
  });
  if (sample === null) throw new Error(`${address} is not a Slotless proxy`);
  return sample;
}

function draw(lines: Line[]): void {
  const { columns, rows } = process.stdout;
  const shown = lines.slice(0, rows || undefined).map(({ text, style }) => {
    const cut = Bun.sliceAnsi(escapeControls(text), 0, columns || undefined, "…");
    return CLEAR_LINE + (style === undefined ? cut : styleText(style, cut));
  });
  // On a full screen, one more line would scroll it.
  process.stdout.write(HOME + shown.join("\r\n") + (shown.length === rows ? "" : `\r\n${CLEAR_BELOW}`));
}

function takeOverTerminal(): void {
  process.stdout.write(ENTER_SCREEN);
  process.on("exit", () => process.stdout.write(LEAVE_SCREEN));
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, () => process.exit(0));
  if (!process.stdin.isTTY) return;
  process.stdin.setRawMode(true).on("data", (typed) => {
    if (QUIT_KEYS.some((key) => typed.includes(key))) process.exit(0);
  });
}

/** Runs until the user quits. A proxy that goes away is tried again each period. */
async function watch(proxy: Connection, address: string, first: Sample): Promise<never> {
  let before: Sample | null = first;
  let lines = (): Line[] => [{ text: `Slotless  ${address}`, style: "bold" }];
  takeOverTerminal();
  process.stdout.on("resize", () => draw(lines()));
  for (;;) {
    draw(lines());
    await Bun.sleep(PERIOD_MS);
    try {
      const [earlier, now]: [Sample | null, Sample] = [before, await read(proxy, address)];
      // After a gap the counters may be another process's, so rates start afresh.
      if (earlier !== null)
        lines = () => view(address, earlier, now, process.stdout.columns || 80, process.stdout.rows || 24);
      before = now;
    } catch (cause) {
      before = null;
      lines = () => [
        ...Bun.wrapAnsi((cause as Error).message, process.stdout.columns || 80)
          .split("\n")
          .map((text): Line => ({ text, style: "red" })),
        { text: "Trying again each second. q quits." },
      ];
    }
  }
}

export async function top(url: string, options: TopOptions): Promise<void> {
  const { proxy, address } = connect(url, options);
  const first = await read(proxy, address);
  if (!options.once && process.stdout.isTTY) return watch(proxy, address, first);
  await Bun.sleep(PERIOD_MS);
  const lines = view(address, first, await read(proxy, address), Infinity, Infinity);
  console.log(lines.map(({ text }) => escapeControls(text)).join("\n"));
  proxy.retire();
}
