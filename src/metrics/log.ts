import type pino from "pino";

const STDERR = 2;
const MAX_UNWRITTEN_BYTES = 1024 * 1024;

/** Clients' text must not move the cursor, reorder a line or start a new one. */
export function escapeControls(text: string): string {
  return text.replace(
    /[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

function readable(json: string): string {
  const { time, level, msg = "", ...fields } = JSON.parse(json);
  const details = Object.entries(fields).map(([name, value]) => ` ${name}=${JSON.stringify(value)}`);
  const clock = new Date(time).toTimeString().slice(0, 8);
  return `${escapeControls(`${clock} ${String(level).toUpperCase().padEnd(5)} ${msg}${details.join("")}`)}\n`;
}

function openLog(): pino.Logger {
  const create: typeof pino = require("pino");
  const stderr = create.destination({ fd: STDERR, sync: true, maxLength: MAX_UNWRITTEN_BYTES });
  // A full disk or a closed terminal loses log lines; it must not stop the proxy.
  stderr.on("error", () => {});
  return create(
    {
      base: null,
      timestamp: create.stdTimeFunctions.isoTime,
      formatters: { level: (level) => ({ level }) },
      hooks: process.getBuiltinModule("node:tty").isatty(STDERR) ? { streamWrite: readable } : {},
    },
    stderr,
  );
}

let logger: pino.Logger | undefined;

function writerOf(level: pino.Level): (detailsOrMessage: object | string, message?: string) => void {
  return (...line) => {
    logger ??= openLog();
    logger.level = log.level;
    logger[level](...line);
  };
}

/** Each thread has its own, and sets its own level. Its first line loads the library: most workers never write one. */
export const log = {
  level: "info" as pino.LevelWithSilent,
  debug: writerOf("debug"),
  info: writerOf("info"),
  warn: writerOf("warn"),
  error: writerOf("error"),
};

const MAX_THROTTLED_KEYS = 1024;
const SWEEP_INTERVAL_MS = 1000;
const quietUntil = new Map<number | bigint, number>();
let nextSweep = 0;

/** True when a line with this key was let through in the last `intervalMs`, so this one should be dropped. */
export function throttled(key: string, intervalMs: number): boolean {
  const now = performance.now();
  // A key may hold a client's text, of any length.
  const id = Bun.hash(key);
  if (now < (quietUntil.get(id) ?? 0)) return true;
  if (now >= nextSweep) {
    nextSweep = now + SWEEP_INTERVAL_MS;
    for (const [other, until] of quietUntil) if (until <= now) quietUntil.delete(other);
  }
  // Evicting a live key would let a flood of distinct keys through.
  if (quietUntil.size >= MAX_THROTTLED_KEYS && !quietUntil.has(id)) return true;
  quietUntil.set(id, now + intervalMs);
  return false;
}
