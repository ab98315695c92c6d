// Judges a history: { events, oddities, crashes, handovers, final }.
//
// event    { kind: append | set | read | put | move, key, tag, token, to, order, outcome: done | not run | unknown, result, request }
// request  { client, proxy, commands, reply, sentAt, answeredAt, mode: { cache, splitting } }
// oddity   { rule, request }: a reply that cannot be its request's, or none at all
// crash    { tags, from, to }: the replica held all that its primary had run before `from`, and the primary ran nothing after `to`
// handover { tags, from, to }: a planned failover began at `from`, and the former primary had stepped down by `to`
// final    each key's tokens at the end, as one string
import { tokensIn } from "./operations.ts";

/** Gives the violations, each { rule, text, requests }, and the number of acknowledged writes that a crash excuses. */
export function check(history) {
  const verdict = new Verdict(history);
  const byKey = Map.groupBy(history.events, (event) => event.key);
  for (const [key, events] of byKey) {
    const kinds = new Set(events.map((event) => event.kind));
    if (kinds.has("put")) verdict.parcel(key, ...events);
    else if (kinds.has("set")) verdict.register(key, events);
    else verdict.log(key, events);
  }
  verdict.atomicity();
  const oddities = history.oddities.map(({ rule, request }) => ({ rule, text: "", requests: [request] }));
  return { violations: [...oddities, ...verdict.violations], excused: verdict.excused };
}

function isBefore(first, second) {
  return first.request.client === second.request.client && first.order < second.order;
}

/** The rule that obliges `read` to show `write`, if any does. */
function obligation(write, read, handovers) {
  if (write.outcome !== "done") return undefined;
  if (isBefore(write, read)) return "own write unseen";
  const { mode, proxy, sentAt } = read.request;
  if (write.request.answeredAt >= sentAt || mode.splitting) return undefined;
  // Until it hears that its replica has taken over, a primary holds writes back but still answers reads.
  const overlaps = ({ tags, from, to }) => tags.includes(read.tag) && write.request.answeredAt >= from && sentAt <= to;
  if (handovers.some(overlaps)) return undefined;
  if (!mode.cache) return "stale read";
  return write.request.proxy === proxy ? "stale cache" : undefined;
}

function parcelFault(put, move, left, arrived) {
  if (left + arrived === "") return put.outcome === "done" && "lost write";
  if (left + arrived !== put.token) return "ran twice";
  if (put.outcome === "not run" || (move?.outcome === "not run" && arrived)) return "ran although refused";
  if (move?.result === "missing") return "wrong reply";
  return move?.outcome === "done" && left && "lost write";
}

class Verdict {
  violations = [];
  excused = 0;
  #history;
  #landed = new Set();

  constructor(history) {
    this.#history = history;
  }

  #report(rule, text, ...events) {
    this.violations.push({ rule, text, requests: [...new Set(events.map((event) => event.request))] });
  }

  /** Whether the write may have run on a primary that died before its replica had it. */
  #atRisk({ tag, to, outcome, request }) {
    // A move with no answer is finished at some later time, from a journal that may be on any shard.
    const unanswered = outcome === "unknown";
    return this.#history.crashes.some(
      (crash) =>
        (crash.tags.includes(tag) || crash.tags.includes(to?.tag) || (unanswered && to !== undefined)) &&
        request.sentAt <= crash.to &&
        (unanswered || request.answeredAt >= crash.from),
    );
  }

  /** Many clients append to it, so its final value is the order in which they ran. */
  log(key, events) {
    const final = tokensIn(this.#history.final.get(key));
    const appends = events.filter((event) => event.kind === "append");
    const byToken = new Map(appends.map((append) => [append.token, append]));
    const places = new Map();
    final.forEach((token, place) => {
      const append = byToken.get(token);
      if (append === undefined) this.#report("wrong key", `${key} holds ${token}, which nobody wrote to it`);
      else if (places.has(append)) this.#report("ran twice", `${key} holds ${token} twice`, append);
      else places.set(append, place);
    });

    const dropped = new Set();
    for (const append of appends) {
      const { token, outcome, result } = append;
      if (places.has(append)) {
        this.#landed.add(append);
        const length = places.get(append) + 1;
        if (outcome === "not run") this.#report("ran although refused", `${key} holds ${token}`, append);
        if (outcome === "done" && result !== length)
          this.#report("wrong reply", `${token} is token ${length} of ${key}, not ${result}`, append);
      } else if (outcome !== "not run" && this.#atRisk(append)) {
        dropped.add(token);
        if (outcome === "done") this.excused++;
      } else if (outcome === "done") {
        this.#report("lost write", `${key} lacks ${token}`, append);
      }
    }

    // A write of unknown outcome may still be on its way when the next one runs. No other may be overtaken.
    const latest = new Map();
    for (const append of places.keys()) {
      const previous = latest.get(append.request.client);
      if (previous === undefined || isBefore(previous, append)) latest.set(append.request.client, append);
      else if (append.outcome === "done")
        this.#report("out of order", `${key} holds ${previous.token} before ${append.token}`, append, previous);
    }

    for (const read of events) {
      if (read.kind !== "read" || read.outcome !== "done") continue;
      const seen = tokensIn(read.result).filter((token) => !dropped.has(token));
      const stray = seen.find((token, place) => token !== final[place]);
      if (stray === undefined) this.#judgeRead(key, read, seen.length, places);
      else this.#report("wrong reply", `${key} never held ${stray} at that place`, read);
    }
  }

  #judgeRead(key, read, length, places) {
    for (const [append, place] of places) {
      const rule = place >= length && obligation(append, read, this.#history.handovers);
      if (rule) return this.#report(rule, `a read of ${key} lacks ${append.token}`, append, read);
      if (place < length && isBefore(read, append))
        return this.#report("out of order", `a read of ${key} saw the later ${append.token}`, read, append);
    }
  }

  /** One client sets it, so its values follow that client's order. */
  register(key, events) {
    const sets = events.filter((event) => event.kind === "set");
    const judge = (value, read) => {
      const source = sets.find((set) => set.token === value);
      const reads = read ? [read] : [];
      if (value && !source) return this.#report("wrong reply", `nobody set ${key} to ${value}`, ...reads);
      if (source?.outcome === "not run") return this.#report("ran although refused", `${key} held ${value}`, source);
      if (source && read && isBefore(read, source))
        return this.#report("out of order", `a read of ${key} saw the later ${value}`, read, source);
      if (source?.outcome === "unknown") return;
      for (const set of sets) {
        const rule = read ? obligation(set, read, this.#history.handovers) : set.outcome === "done" && "lost write";
        if (!rule || (source && set.order <= source.order)) continue;
        if (!this.#atRisk(set))
          return this.#report(rule, `${key} held ${value || "nil"}, not ${set.token}`, set, ...reads);
        if (!read) this.excused++;
      }
    };
    for (const read of events) if (read.kind === "read" && read.outcome === "done") judge(read.result, read);
    judge(this.#history.final.get(key));
  }

  /** It is put in one list and perhaps moved to another, so there is one copy, where the replies say. */
  parcel(key, put, move) {
    const { final } = this.#history;
    const [left, arrived] = [final.get(key), move ? final.get(move.to.key) : ""];
    const events = move ? [put, move] : [put];
    const text = `${key} holds "${left}"${move ? `, and ${move.to.key} "${arrived}"` : ""}`;
    const rule = parcelFault(put, move, left, arrived);
    if (!rule) return;
    if (events.some((event) => event.outcome !== "not run" && this.#atRisk(event))) this.excused++;
    else this.#report(rule, text, ...events);
  }

  /** The appends of one transaction or script to one slot land together or not at all, even in a crash. */
  atomicity() {
    const appends = this.#history.events.filter((event) => event.kind === "append");
    for (const together of Map.groupBy(appends, (append) => append.request).values()) {
      const landed = together.filter((append) => this.#landed.has(append));
      const torn = together.find((append) => !landed.includes(append) && landed.some(({ tag }) => tag === append.tag));
      if (torn) this.#report("not atomic", `${torn.key} lacks ${torn.token}, although its slot has the rest`, torn);
    }
  }
}

function shorten(text) {
  return text.length > 200 ? `${text.slice(0, 60)} ... ${text.slice(-135)}` : text;
}

/** A violation as a few lines of text. */
export function describe({ rule, text, requests }) {
  const lines = requests.map(({ client, proxy, commands, reply, sentAt, answeredAt = sentAt, mode = {} }) => {
    const features = Object.keys(mode).filter((feature) => mode[feature]);
    const who = [`client ${client}`, `proxy ${proxy}`, ...features].join(", ");
    const sent = commands.map((command) => command.join(" ").replaceAll("\n", " ")).join("; ");
    const got = JSON.stringify(reply, (_, value) => (value instanceof Error ? `-${value.message}` : value));
    return `  ${sentAt.toFixed(1)}..${answeredAt.toFixed(1)} ms (${who}) ${shorten(sent)} -> ${shorten(String(got))}`;
  });
  return [text ? `${rule}: ${text}` : rule, ...lines].join("\n");
}
