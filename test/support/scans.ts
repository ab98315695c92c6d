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

/** Sets `count` keys, and gives their names in order. */
export async function populate(connection, count, prefix = "key:") {
  const keys = Array.from({ length: count }, (_, i) => prefix + i);
  const replies = await connection.pipeline(keys.map((key) => ["SET", key, "x"]));
  const failure = replies.find((reply) => reply !== "OK");
  if (failure) throw failure;
  return keys.sort();
}
