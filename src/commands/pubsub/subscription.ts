import { compileGlob } from "../../keyspace/glob.ts";
import type { Mapping } from "../../keyspace/mapping.ts";
import type { Kind, Message, Source } from "./source.ts";
import { sourcesFor } from "./taps.ts";

type Matcher = (channel: string) => boolean;

function matcherOf({ kind, name }: Source): Matcher {
  return kind === "pattern" ? compileGlob(name) : (channel) => channel === name;
}

/** One channel or pattern of one client. */
export class Subscription {
  /** Its own name first. */
  readonly sources: Source[];
  /** The client has been told of it, so its messages may follow. */
  confirmed = false;
  #matchers: Matcher[] | undefined;

  constructor(
    mapping: Mapping,
    readonly kind: Kind,
    readonly name: string,
  ) {
    this.sources = sourcesFor(mapping, kind, name);
  }

  /** Several of its sources may bring the same notification, and the first of those counts. */
  takesNotification(heard: Message, userChannel: string): boolean {
    this.#matchers ??= this.sources.map(matcherOf);
    if (!this.#matchers[0](userChannel)) return false;
    return this.sources[this.#matchers.findIndex((matches) => matches(heard.channel))]?.id === heard.sourceId;
  }
}
