/** Polls until `condition` gives something truthy, and returns that. A throw ends the wait. */
export async function until<T>(
  condition: () => T | Promise<T>,
  { timeout = 15_000, interval = 10, what = String(condition) } = {},
): Promise<NonNullable<T>> {
  const deadline = performance.now() + timeout;
  for (;;) {
    const result = await condition();
    if (result) return result;
    if (performance.now() > deadline) throw new Error(`waited ${timeout} ms in vain for ${what}`);
    await Bun.sleep(interval);
  }
}
