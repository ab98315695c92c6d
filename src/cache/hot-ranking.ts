// The main thread's part in finding hot keys: it adds up what the workers saw.
import type { Settings } from "../config/parameters.ts";
import { Topic } from "../threads/topic.ts";

export const WINDOW_MS = 500;
const MAX_RANKED = 1024;
/** Rates are estimates, so a hot key stays hot down to this share of the threshold. */
const COOLING = 0.7;

export interface KeyRate {
  database: number;
  key: string;
  /** Reads per second. */
  rate: number;
}

export interface RankedKey extends KeyRate {
  hot: boolean;
}

/** A worker gives the rates of its last window, and gets the ranking over all workers, hottest first. */
export const reportRates = new Topic<KeyRate[], RankedKey[]>("hot-keys.report");

export const currentRanking = new Topic<void, RankedKey[]>("hot-keys.ranking");

export function serveRanking(settings: Settings): void {
  let reports: { at: number; rates: KeyRate[] }[] = [];
  let wasHot = new Set<string>();
  const nameOf = ({ database, key }: KeyRate): string => `${database} ${key}`;

  const rank = (rates: KeyRate[]): RankedKey[] => {
    const now = performance.now();
    // Each worker's last two reports. The margin keeps out a third when a timer is a little early.
    reports = [...reports.filter(({ at }) => now - at < 2 * WINDOW_MS - 20), { at: now, rates }];
    const all = reports.flatMap((report) => report.rates);
    const ranking = Array.from(Map.groupBy(all, nameOf), ([name, seen]) => {
      const rate = Math.round(seen.reduce((sum, one) => sum + one.rate, 0) / 2);
      return { ...seen[0], rate, hot: rate > settings.hotkey_threshold * (wasHot.has(name) ? COOLING : 1) };
    });
    ranking.sort((a, b) => b.rate - a.rate).splice(MAX_RANKED);
    wasHot = new Set(ranking.filter(({ hot }) => hot).map(nameOf));
    return ranking;
  };
  reportRates.serve(rank);
  currentRanking.serve(() => rank([]));
}
