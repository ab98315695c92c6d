// Commands about the server as a whole.
import { alone, type Family } from "../policy.ts";
import { clientCommands } from "./client.ts";
import { iinfo, info, riinfo } from "./info.ts";

export const serverCommands: Family = {
  policies: {
    ...clientCommands.policies,
    info: alone(info, { class: "per slot", note: "merged over the shards, with a Proxy section" }),
    iinfo: alone(iinfo, { arity: -2, note: "one shard's own INFO" }),
    riinfo: alone(riinfo, { arity: -3, note: "one replica's own INFO" }),
  },
  start(proxy) {
    clientCommands.start?.(proxy);
  },
};
