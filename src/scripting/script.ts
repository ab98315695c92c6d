// One script, and the texts by which a node runs it.

import { type ProxyContext, perWorker } from "../session/proxy-context.ts";
import type { Profile } from "./analysis/usage.ts";
import { Head } from "./head.ts";
import { chunkOf, splitShebang, wrapperOf } from "./runtime/wrap.ts";
import { type Callable, Source, shaOf } from "./source.ts";

/** Until then a node keeps nothing of it. Some programs make a new text for each call. */
const RUNS_WHILE_COLD = 8;
const ENTRY_OVERHEAD = 2048;
const SHEBANG = /^#!lua(?: +flags=([a-z,-]*))? *\r?$/;
const FLAGS = new Set(["no-writes", "allow-oom", "allow-stale", "no-cluster", "allow-cross-slot-keys"]);

/** A text that nodes keep. */
export class Form {
  readonly sha: string;
  readonly bySha: Head;
  readonly byText: Head;
  readonly textSha: string;

  /** A node may evict a text that it first got by EVAL, even after SCRIPT LOAD. So EVAL gets another, unless it is the user's. */
  constructor(
    readonly text: string,
    isUsers = false,
  ) {
    this.sha = shaOf(text);
    this.bySha = new Head("EVALSHA", this.sha);
    this.byText = new Head("EVAL", isUsers ? text : `${text} `);
    this.textSha = shaOf(this.byText.operand);
  }
}

/** By shebang. */
const runnersOf = perWorker(() => new Map<string, Form>());

/** Null for a shebang that only a node can judge. */
function flagsIn(shebang: string): string[] | null {
  const match = SHEBANG.exec(shebang);
  const flags = match && (match[1]?.split(",").filter(Boolean) ?? []);
  return flags?.every((flag) => FLAGS.has(flag)) ? [...new Set(flags)].sort() : null;
}

export class Script implements Callable {
  readonly source: Source;
  readonly functionName = null;
  readonly profile: Profile;
  readonly flags: string[] | null;
  stays = 0;
  runs = 0;
  /** False where only a node can tell whether it compiles, until one has. EVALSHA does not find it then. */
  valid: boolean;
  /** It has been used since the cache last made room. */
  used = true;
  /** It came by SCRIPT LOAD to this worker. */
  loaded = false;
  readonly #proxy: ProxyContext;
  /** To a client the cluster is a standalone, so `no-cluster` is left out. */
  readonly #shebang: string;
  #direct: Form | null = null;
  #mapped: Form | null = null;

  constructor(proxy: ProxyContext, text: string) {
    const source = new Source(proxy.catalog, text, false);
    const { shebang } = source;
    const flags = shebang === "" ? null : flagsIn(shebang);
    const kept = flags?.filter((flag) => flag !== "no-cluster");
    this.#proxy = proxy;
    this.source = source;
    this.profile = source.profileOf("");
    this.flags = shebang === "" ? null : (flags ?? []);
    this.#shebang = kept === undefined ? shebang : `#!lua${kept.length > 0 ? ` flags=${kept}` : ""}`;
    this.valid = source.parses && (shebang === "" || (flags !== null && shebang !== text));
  }

  get isHot(): boolean {
    return this.runs >= RUNS_WHILE_COLD;
  }

  /** Without its forms: a few scripts have those, and the runtime in them is far larger than most texts. */
  get size(): number {
    return 2 * this.source.text.length + ENTRY_OVERHEAD;
  }

  get forms(): Form[] {
    return [this.#direct, this.#mapped].filter((form) => form !== null);
  }

  get direct(): Form {
    const { text, returnsErrors } = this.source;
    const { cluster } = this.#proxy.mapping.layout;
    this.#direct ??= cluster
      ? new Form(wrapperOf(this.#proxy).direct(this.#shebang, splitShebang(text)[1], returnsErrors))
      : new Form(text, true);
    return this.#direct;
  }

  get mapped(): Form {
    this.#mapped ??= new Form(wrapperOf(this.#proxy).mapped(this.#shebang, this.source.code));
    return this.#mapped;
  }

  /** It takes `chunk` as its last argument. */
  get runner(): Form {
    const make = (shebang: string): Form => new Form(wrapperOf(this.#proxy).runner(shebang));
    return runnersOf(this.#proxy).getOrInsertComputed(this.#shebang, make);
  }

  get chunk(): string {
    return chunkOf(this.source.code, false);
  }
}
