// Watched transactions across slots. Those of one turn share a gate and a commit, unless one could abort another.
import { Batches, type Vet, type WriteJob, writing } from "../atomic/batches.ts";
import { nilArray } from "../resp/replies.ts";
import type { Protocol, Reply } from "../resp/reply.ts";
import { replyFor } from "../session/execute.ts";
import { type ProxyContext, perWorker } from "../session/proxy-context.ts";
import type { Watch } from "./watch.ts";

interface WatchedJob extends WriteJob {
  watch: Watch;
  abort(reply: Reply): void;
  /** The stored names that its batch writes. */
  written: Set<string>;
}

function batchesIn({ gates }: ProxyContext, protocol: Protocol): Batches<WatchedJob> {
  const dropChanged: Vet<WatchedJob> = (jobs, end, patienceMs) =>
    Promise.all(
      Array.from(jobs, async (job) => {
        const check = job.watch.isUnchanged().catch(replyFor);
        // One that watches a key on a stalled shard is aborted, as it holds up the others.
        const verdict = (patienceMs === undefined || (await gates.within(patienceMs, check))) && (await check);
        if (verdict === true) return;
        end(job);
        if (verdict === false) job.abort(nilArray(protocol));
        else job.fail(verdict);
      }),
    );
  return new Batches(gates, writing(gates, protocol, dropChanged));
}

const batchesOf = perWorker((proxy) => ({ 2: batchesIn(proxy, 2), 3: batchesIn(proxy, 3) }));

/** `writes` are the stored names that the job may write. */
export function addWatched(proxy: ProxyContext, job: Omit<WatchedJob, "written">, writes: string[]): void {
  const batches = batchesOf(proxy)[job.session.protocol];
  // All watches of a batch are checked before any of it runs.
  if (job.watch.keys.keys().some((stored) => batches.latest?.written.has(stored))) batches.startNow();
  const written = batches.latest?.written ?? new Set();
  for (const stored of writes) written.add(stored);
  batches.add({ ...job, written });
}
