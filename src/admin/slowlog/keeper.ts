// The main thread's side of the logs: one list for all workers, which outlives each.
import type { Control } from "../../backend/control/control.ts";
import { LOG_NAMES, type LogName } from "../../backend/node-limits.ts";
import type { Settings } from "../../config/parameters.ts";
import { sharedRun } from "../../threads/shared-run.ts";
import { Confirmer, type Suspect } from "./confirm.ts";
import { type Candidate, cluesToSlow, countLog, type Entry, handOver, readLog, resetLog, updateLogs } from "./entry.ts";

class Log {
  /** Oldest first. */
  entries: (Entry & { id: number })[] = [];
  #nextId = 0;

  add(entries: Entry[], length: number): void {
    for (const { at, cost, args, address, clientName } of entries.sort((a, b) => a.at - b.at)) {
      this.entries.push({ id: this.#nextId++, at, cost, args, address, clientName });
    }
    this.entries.splice(0, Math.max(0, this.entries.length - length));
  }
}

export function keepLogs(backend: { control: Control }, settings: Settings): void {
  const confirmer = new Confirmer(backend, settings);
  const logs = new Map<LogName, Log>();
  const logOf = (name: LogName): Log => logs.getOrInsertComputed(name, () => new Log());
  const update = sharedRun(async () => {
    const handovers = await handOver.askWorkers();
    const candidatesFor = (name: LogName): Candidate[] => handovers.flatMap((handover) => handover[name].candidates);
    const confirmed = await confirmer.confirm(
      candidatesFor("slow").filter((one): one is Suspect => one.trace !== null),
    );
    for (const name of handovers.length > 0 ? LOG_NAMES : []) {
      const certain = candidatesFor(name).filter(({ trace }) => trace === null);
      logOf(name).add(name === "slow" ? [...certain, ...confirmed] : certain, handovers[0][name].length);
    }
  });
  const updated = (name: LogName): Promise<Log> => update().then(() => logOf(name));
  updateLogs.serve(update);
  cluesToSlow.serve((since) => confirmer.cluesSince(since));
  readLog.serve(async ({ name, count }) => (await updated(name)).entries.toReversed().slice(0, count));
  countLog.serve(async (name) => (await updated(name)).entries.length);
  resetLog.serve(async (name) => {
    (await updated(name)).entries = [];
  });
}
