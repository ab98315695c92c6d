import { ANY_COPY, REPEATABLE } from "../backend/call.ts";
import { feedsWaiters } from "./blocking/presence.ts";
import type { CommandSpec } from "./command-spec.ts";
import { Access, type Policy } from "./policy.ts";

/** Reads whose reply depends on their keys' values alone. The backend's flags cannot tell: TTL is read-only too. */
const CACHEABLE = new Set(
  `get mget strlen getrange substr getbit bitcount bitpos bitfield_ro exists type
  hget hmget hgetall hkeys hvals hlen hexists hstrlen lrange lindex llen lpos smembers sismember smismember scard
  zrange zrangebyscore zrangebylex zrevrange zrevrangebyscore zrevrangebylex zscore zmscore zcard zcount zlexcount
  zrank zrevrank geopos geodist geohash geosearch xrange xrevrange xlen`.split(/\s+/),
);

/** What is known of one command before any client sends it. It holds no state. */
export class Command {
  readonly name: string;
  readonly nameBytes: Buffer;
  readonly minArguments: number;
  readonly maxArguments: number;
  readonly access: Access;
  /** It may change data. */
  readonly writes: boolean;
  readonly cacheable: boolean;
  /** It can wake a blocked client. */
  readonly feeds: boolean;
  readonly callFlags: number;
  /** With no more arguments than this, its only key is the first and it can be forwarded unread. Otherwise 0. */
  readonly directUpTo: number;
  readonly subcommands = new Map<string, Command>();

  constructor(
    readonly spec: CommandSpec,
    readonly policy: Policy,
    /** Its place among the counters. */
    readonly id: number,
    directUpTo: number,
  ) {
    const { name, arity, flags } = spec;
    const readOnly = flags.includes("readonly");
    this.name = name;
    this.nameBytes = Buffer.from(name, "latin1");
    this.minArguments = Math.abs(arity);
    this.maxArguments = arity < 0 ? 2 ** 31 - 1 : arity;
    this.directUpTo = Math.min(directUpTo, this.maxArguments);
    // A keyed command that does not say that it only reads is taken for a write.
    const unsure = !readOnly && spec.keys.length > 0 && policy.access !== Access.read;
    this.writes = policy.writes ?? (flags.includes("write") || unsure);
    const usual = this.writes ? Access.write : Access.read;
    this.access = policy.access ?? (flags.includes("no_auth") ? Access.anonymous : usual);
    this.cacheable = CACHEABLE.has(name);
    this.feeds = feedsWaiters(name);
    this.callFlags = readOnly ? REPEATABLE | ANY_COPY : 0;
  }

  /** As people write it: `CLIENT LIST`. */
  get title(): string {
    return this.name.replace("|", " ").toUpperCase();
  }

  has(flag: string): boolean {
    return this.spec.flags.includes(flag);
  }
}
