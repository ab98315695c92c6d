// What a flush does about the moves in progress.
import { orThrow } from "../../resp/replies.ts";
import { OwnScript } from "../own-script.ts";
import type { ProxyContext } from "../proxy-context.ts";
import { enter, type Move, readJournals } from "./journal.ts";

const CANCEL = new OwnScript("allow-oom", "return redis.call('SET', KEYS[1], 'delivered', 'NX')");

/** The receipt stops a delivery that is already on its way. */
async function forestall(proxy: ProxyContext, { destination, receipt }: Move): Promise<void> {
  orThrow(await CANCEL.run(proxy, destination.slot, [receipt], [], destination.repeatable));
}

/** Gives no move if its value is not in escrow: what that one takes may have been written after the flush. */
async function cancel(proxy: ProxyContext, move: Move): Promise<Move[]> {
  const { source, escrow } = move;
  if (orThrow(await proxy.backend.call(source.slot, ["EXISTS", escrow], source.repeatable)).integer === 0) return [];
  await forestall(proxy, move);
  orThrow(await proxy.backend.call(source.slot, ["UNLINK", escrow], source.repeatable));
  return [move];
}

/** Runs a flush so that no value which is in escrow now appears after it. Rejects with an ErrorReply. */
export async function cancellingMoves(
  proxy: ProxyContext,
  into: number | "all",
  flush: () => Promise<unknown>,
): Promise<void> {
  const moves = proxy.mapping.layout.cluster ? await readJournals(proxy) : [];
  const affected = moves.filter(({ order }) => into === "all" || order.destination.database === into);
  const cancelled = (await Promise.all(affected.map((move) => cancel(proxy, move)))).flat();
  await flush();
  // The flush may have taken the receipts, and the entries through which recovery clears them away.
  await Promise.all(
    cancelled.map(async (move) => {
      orThrow(await enter(proxy, move));
      await forestall(proxy, move);
    }),
  );
}
