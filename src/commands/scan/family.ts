// Commands over a whole database, and scans within one key.
import { alone, type Family } from "../policy.ts";
import { passThrough } from "../server/every-shard.ts";
import { dbsize, keys } from "./count.ts";
import { flushall, flushdb } from "./flush.ts";
import { iscan, scan } from "./scan.ts";

export const scanCommands: Family = {
  policies: {
    scan: alone(scan),
    iscan: alone(iscan, { arity: -3, note: "scans one shard, in the client's database" }),
    keys: alone(keys, { class: "per slot", plan: passThrough }),
    dbsize: alone(dbsize, { class: "per slot", plan: passThrough }),
    flushdb: alone(flushdb, { class: "per slot", plan: passThrough }),
    flushall: alone(flushall, { class: "per slot", plan: passThrough }),
  },
};
