import type { Redis } from "ioredis";
import type { Address } from "./connection.ts";

export type Fields = Partial<Record<string, string>>;

export async function readInfo(redis: Redis, ...sections: string[]): Promise<Fields> {
  const fields: Fields = {};
  for (const line of (await redis.info(...sections)).split("\r\n")) {
    const colon = line.indexOf(":");
    if (colon > 0) fields[line.slice(0, colon)] = line.slice(colon + 1);
  }
  return fields;
}

/** A RESP2 map: names and values in turn. */
export function fieldsOf(reply: unknown): Fields {
  const items = reply as unknown[];
  const fields: Fields = {};
  for (let at = 0; at + 1 < items.length; at += 2) fields[String(items[at])] = String(items[at + 1]);
  return fields;
}

export interface Replication {
  /** Whom it replicates. A primary has none. */
  upstream: Address | undefined;
  linkUp: boolean;
  fullSync: boolean;
  loading: boolean;
  /** Offsets can be compared only within one history. */
  history: string;
  /** The history that it followed before it was promoted. */
  formerHistory: string;
  /** What a primary has written, or a replica has applied. */
  offset: number;
  replicas: Address[];
}

export async function readReplication(redis: Redis): Promise<Replication> {
  const info = await readInfo(redis, "replication", "persistence");
  const replicas: Address[] = [];
  for (let index = 0; index < Number(info.connected_slaves); index++) {
    const match = /^ip=([^,]+),port=(\d+)/.exec(info[`slave${index}`] ?? "");
    // Backup tools that speak the replication protocol listen on no port.
    if (match && match[2] !== "0") replicas.push({ host: match[1], port: Number(match[2]) });
  }
  const primary = info.role === "master";
  return {
    upstream: primary ? undefined : { host: info.master_host ?? "", port: Number(info.master_port) },
    linkUp: info.master_link_status === "up",
    fullSync: info.master_sync_in_progress === "1",
    loading: info.loading === "1" || info.async_loading === "1",
    history: info.master_replid ?? "",
    formerHistory: info.master_replid2 ?? "",
    offset: Number(primary ? info.master_repl_offset : info.slave_repl_offset),
    replicas,
  };
}
