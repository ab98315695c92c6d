// What `slotless top` reads from a proxy at one instant.
import type { Redis } from "ioredis";
import { isReplyError } from "../backend/control/connection.ts";
import { type Fields, fieldsOf, readInfo } from "../backend/control/info.ts";

export interface Sample {
  /** In milliseconds, on this process's clock. */
  at: number;
  info: Fields;
  /** Null when the account may not see them. */
  hotKeys: [database: number, key: string, rate: number][] | null;
  suggestedPins: Fields[];
}

async function readHotKeys(proxy: Redis): Promise<Sample["hotKeys"]> {
  try {
    return (await proxy.call("QUERYCACHE", "HOTKEYS")) as Sample["hotKeys"];
  } catch (cause) {
    if (isReplyError(cause) && cause.message.startsWith("NOPERM")) return null;
    throw cause;
  }
}

/** Resolves to null when the server is no Slotless proxy. None of its commands reaches the backend. */
export async function takeSample(proxy: Redis): Promise<Sample | null> {
  const info = await readInfo(proxy, "proxy", "clients");
  const at = performance.now();
  if (info.proxy_workers === undefined) return null;
  const [hotKeys, pins] = await Promise.all([readHotKeys(proxy), proxy.call("PINS")]);
  const [, , , suggested] = pins as [string, unknown[], string, unknown[]];
  return { at, info, hotKeys, suggestedPins: suggested.map(fieldsOf) };
}

/** INFO's numbered lines, such as `shard0:slots=5461,replicas=1`, in order. */
export function numbered({ info }: Sample, prefix: string): Fields[] {
  const lines: Fields[] = [];
  for (let line = info[`${prefix}0`]; line !== undefined; line = info[`${prefix}${lines.length}`]) {
    lines.push(Object.fromEntries(line.split(",").map((part) => part.split("="))));
  }
  return lines;
}
