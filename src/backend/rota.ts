import { turnMicros } from "../resp/turn.ts";
import type { Node } from "./node.ts";

const WINDOW_MICROS = 200_000;
/** A run is at most this part of the last window's reads, a few milliseconds' worth, so slow reads still spread. */
const RUN_SHARE = 1 / 64;
/** Nor is one client's pipeline kept on a node for longer, so that its own reads spread evenly too. */
const MOST_OF_ONE_CLIENT = 8;

/**
 * Shares reads out over nodes by weight. Under load, the reads of one turn go to one node in a run, since every node
 * that is asked costs a write and a read of its own. Each run goes to the node that is furthest behind its share.
 */
export class Rota {
  #nodes: Node[] = [];
  #weights: number[] = [];
  /** By node: its reads so far, over its weight. */
  #served: number[] = [];
  #current = 0;
  #run = 0;
  #longestRun = 1;
  #turn = 0;
  #client: object | null = null;
  #ofClient = 0;
  #windowStart = 0;
  #windowReads = 0;

  set(nodes: Node[], weights: number[]): void {
    this.#nodes = nodes;
    if (Bun.deepEquals(weights, this.#weights)) return;
    this.#weights = weights;
    this.#served = weights.map((weight) => (weight > 0 ? 0 : Number.POSITIVE_INFINITY));
    this.#current = this.#run = 0;
  }

  next(client: object): Node {
    const turn = turnMicros();
    this.#ofClient = client === this.#client ? this.#ofClient + 1 : 1;
    this.#client = client;
    if (turn !== this.#turn || this.#run >= this.#longestRun || this.#ofClient > MOST_OF_ONE_CLIENT)
      this.#beginRun(turn);
    this.#run++;
    return this.#nodes[this.#current];
  }

  #beginRun(turn: number): void {
    const served = this.#served;
    served[this.#current] += this.#run / this.#weights[this.#current];
    for (let node = 0; node < served.length; node++) if (served[node] < served[this.#current]) this.#current = node;
    this.#windowReads += this.#run;
    this.#run = 0;
    this.#ofClient = 1;
    this.#turn = turn;
    const elapsed = (turn - this.#windowStart) >>> 0;
    if (elapsed < WINDOW_MICROS) return;
    this.#longestRun = Math.ceil((this.#windowReads * RUN_SHARE * WINDOW_MICROS) / elapsed);
    this.#windowStart = turn;
    this.#windowReads = 0;
  }
}
