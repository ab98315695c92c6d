import type { Reply } from "../resp/reply.ts";

/** One field of a reply to INFO, or "" if it has none. */
export function infoField(info: Reply, name: string): string {
  return new RegExp(`^${name}:(.*)`, "m").exec(info.text)?.[1] ?? "";
}

/** It differs for each process, so it tells a server from its replicas and from itself before a restart. */
export function runIdIn(info: Reply): string {
  return infoField(info, "run_id");
}
