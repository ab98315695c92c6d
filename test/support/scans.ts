/** Runs a scan to its end. `between(step)` runs after each step but the last; `command(cursor)` gives a step's words. */
export async function scanAll(connections, command = (cursor) => ["SCAN", cursor], between = (_step) => {}) {
  const all = [connections].flat();
  const items = [];
  const cursors = [];
  for (let cursor = "0"; ; ) {
    const [next, page] = await all[cursors.length % all.length].call(...command(cursor));
    for (const item of page) items.push(item);
    cursors.push(next);
    if (next === "0") return { items, found: [...new Set(items)].sort(), cursors };
    if (cursors.length > 20_000) throw new Error("the scan does not end");
    cursor = next;
    await between(cursors.length);
  }
}

/** Takes a scan's first step, and gives the function that takes the others and gives all the names. */
export async function beginScan(connection, ...options) {
  const [cursor, first] = await connection.call("SCAN", 0, ...options);
  return async () => {
    const rest =
      cursor === "0"
        ? { found: [] }
        : await scanAll(connection, (at) => ["SCAN", at === "0" ? cursor : at, ...options]);
    return new Set([...first, ...rest.found]);
  };
}

/** Sets `count` keys, and gives their names in order. */
export async function populate(connection, count, prefix = "key:") {
  const keys = Array.from({ length: count }, (_, i) => prefix + i);
  const replies = await connection.pipeline(keys.map((key) => ["SET", key, "x"]));
  const failure = replies.find((reply) => reply !== "OK");
  if (failure) throw failure;
  return keys.sort();
}
