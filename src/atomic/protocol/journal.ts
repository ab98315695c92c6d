// Reading and clearing one commit's records. Neither needs a gate: what is deleted here has lost its meaning for good.
import type { Argument } from "../../resp/frame.ts";
import { orThrow } from "../../resp/replies.ts";
import type { Host } from "./host.ts";
import { commitsKey, type Fields, fieldOf, logFieldOf, type Work } from "./records.ts";
import { all, send } from "./sending.ts";

/** Where a node is to store a piece of a script's log, provided that it has the intent. */
export interface LogPlace {
  key: string;
  intent: string;
  field: string;
}

function parseField(value: Buffer): unknown {
  const end = value.indexOf("\n");
  const parsed = JSON.parse(value.toString("latin1", 0, end < 0 ? undefined : end));
  return end < 0 ? parsed : { ...parsed, commands: value.subarray(end + 1) };
}

export class Journal {
  /** Where a finisher has looked for records. A try that fails may have cleared the decision that names them. */
  readonly homes = new Set<number>();
  /** By home: the fields that may hold a piece of a log, and the pieces that have been read. */
  readonly #logs = new Map<number, Map<string, string | null>>();

  constructor(
    readonly host: Host,
    readonly id: string,
  ) {}

  /** The command that stores these fields. `work` is given as it is stored. */
  entry(home: number, fields: Partial<Omit<Fields, "work">>, work?: Buffer): Argument[] {
    const pairs = Object.entries(fields).filter(([, value]) => value !== undefined);
    const flat = pairs.flatMap(([kind, value]) => [fieldOf(this.id, kind as keyof Fields), JSON.stringify(value)]);
    return ["HSET", commitsKey(home), ...flat, ...(work === undefined ? [] : [fieldOf(this.id, "work"), work])];
  }

  async read<Kind extends keyof Fields>(home: number, ...kinds: Kind[]): Promise<Partial<Pick<Fields, Kind>>> {
    const command = ["HMGET", commitsKey(home), ...kinds.map((kind) => fieldOf(this.id, kind))];
    const values = orThrow(await send(this.host, home, { commands: [command], read: true })).elements();
    const found = kinds.flatMap((kind, at) => (values[at].isNull ? [] : [[kind, parseField(values[at].payload)]]));
    return Object.fromEntries(found);
  }

  placeInLog(home: number, step: number, offset: number): LogPlace {
    const field = logFieldOf(this.id, step, offset);
    this.#logs.getOrInsert(home, new Map()).set(field, null);
    return { key: commitsKey(home), intent: fieldOf(this.id, "intent"), field };
  }

  async fetchLogs(home: number): Promise<void> {
    const items = orThrow(
      await send(this.host, home, { commands: [["HGETALL", commitsKey(home)]], read: true }),
    ).elements();
    const pieces = items.flatMap((field, at): [string, string][] =>
      at % 2 === 0 && field.text.startsWith(`${this.id}:log:`) ? [[field.text, items[at + 1].text]] : [],
    );
    this.#logs.set(home, new Map(pieces));
  }

  /** From the pieces that have been fetched, which may overlap. Null if one is missing. */
  logOf(step: number): string | null {
    const pieces = [...this.#logs.values()]
      .flatMap((fields) => [...fields])
      .map(([field, bytes]) => ({ place: field.split(":").slice(-2).map(Number), bytes: bytes ?? "" }))
      .filter(({ place }) => place[0] === step)
      .sort((a, b) => a.place[1] - b.place[1]);
    let log = "";
    for (const { place, bytes } of pieces) {
      if (place[1] > log.length) return null;
      log += bytes.slice(log.length - place[1]);
    }
    return log;
  }

  /** Opens the keys of a script that cannot be finished. No node runs more of it, and whoever finds the rest clears it. */
  async abandon(home: number): Promise<boolean> {
    const { intent } = await this.read(home, "intent");
    if (intent?.script) await this.#delete(home, ["HDEL", commitsKey(home), fieldOf(this.id, "intent")]);
    return intent?.script === true;
  }

  /** Once it is gone, nothing of the commit runs again. */
  clearDecision(decider: number): Promise<void> {
    return this.#delete(decider, ["HDEL", commitsKey(decider), fieldOf(this.id, "decision"), fieldOf(this.id, "rest")]);
  }

  /** After `clearKeys`, if its work has not run: nothing else leads to those. */
  clearIntent(home: number): Promise<void> {
    const fields = [fieldOf(this.id, "intent"), fieldOf(this.id, "work"), ...(this.#logs.get(home)?.keys() ?? [])];
    return this.#delete(home, ["HDEL", commitsKey(home), ...fields]);
  }

  async clearKeys({ parts, scratch }: Work): Promise<void> {
    await all([
      ...parts.map(([slot, key]) => this.#delete(slot, ["UNLINK", key])),
      ...scratch.map(([slot, database, key]) => this.#delete(slot, ["UNLINK", key], database)),
    ]);
  }

  async #delete(slot: number, command: Argument[], database = 0): Promise<void> {
    orThrow(await send(this.host, slot, { commands: [command], database }));
  }
}
