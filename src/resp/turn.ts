// One turn of the event loop: every ready socket is read, then everything that they produced is written.
// Writing once per turn is what lets many clients share one system call on a link.

export interface Flushable {
  flush(): void;
}

export interface Lingering {
  onWaitOver(): void;
}

const BRIEF_MS = 4;

const dirty: (Flushable | null)[] = [];
let dirtyCount = 0;
const waiting: Lingering[] = [];
let open = false;
let micros = 0;
const clock = new Float64Array(1);

/** For a loop that ends its turns itself. */
export function beginTurn(): void {
  open = true;
  readClock();
}

/** Moves the turn's time up to now, for work that is long enough to afford it. */
export function readClock(): void {
  clock[0] = performance.now();
  micros = (clock[0] * 1000) | 0;
}

/** Writes what the turn has produced. Returns whether that, or `afterwards`, has produced more. */
export function finishTurn(afterwards?: () => void): boolean {
  // What a flush produces waits for the next turn, so that one busy client cannot keep this one going.
  const count = dirtyCount;
  for (let i = 0; i < count; i++) (dirty[i] as Flushable).flush();
  const later = dirtyCount - count;
  for (let i = 0; i < dirtyCount; i++) dirty[i] = i < later ? dirty[count + i] : null;
  dirtyCount = later;
  afterwards?.();
  open = false;
  return dirtyCount > 0;
}

/** For a turn of Bun's loop. */
function begin(): void {
  beginTurn();
  setImmediate(finish);
}

function finish(): void {
  if (finishTurn()) begin();
}

/** Use it in place of `setImmediate`, which a worker's own loop runs as late as its timers. */
export function flushThisTurn(item: Flushable): void {
  if (!open) begin();
  dirty[dirtyCount++] = item;
}

function endWaits(): void {
  for (const item of waiting.splice(0)) item.onWaitOver();
}

/** All that wait share one timer, so the wait may be over at once. */
export function waitBriefly(item: Lingering): void {
  if (waiting.push(item) === 1) setTimeout(endWaits, BRIEF_MS);
}

/** When this turn began, in microseconds that wrap at 32 bits. Reading the real clock costs as much as a parse. */
export function turnMicros(): number {
  if (!open) begin();
  return micros;
}

/** The same instant, as `performance.now()` gives it. */
export function turnMillis(): number {
  if (!open) begin();
  return clock[0];
}
