import { expect, test } from "bun:test";
import fc from "fast-check";
import { ABSENT, HashIndex } from "../../src/cache/hash-index.ts";
import { Store } from "../../src/cache/store.ts";
import { allocateCounters, Count, Counters } from "../../src/metrics/counters.ts";
import { encodeCommand } from "../../src/resp/frame.ts";
import { bulk } from "../../src/resp/replies.ts";
import { FULL } from "../support/differential.ts";

function startStore() {
  const counters = new Counters(allocateCounters(1));
  const store = new Store(() => true, counters);
  const add = (hash, value, expiresAt = Number.POSITIVE_INFINITY) => {
    const bytes = encodeCommand(["GET", hash]);
    const request = { bytes, start: 0, end: bytes.length };
    const query = { hash, scope: 2, request, keyCount: 1, keyHash: () => hash, stamp: 0, endsWithKey: false };
    store.add({ ...query, expiresAt }, bulk(value));
  };
  const read = (hash) => {
    const reply = store.get(hash)?.use();
    const text = reply?.text;
    reply?.release();
    return text;
  };
  return { store, add, read, memory: () => counters.total(Count.cache_memory_bytes) };
}

test("the index agrees with a Map, also where keys collide at its end", () => {
  const key = fc.tuple(fc.integer({ min: 1016, max: 1031 }), fc.nat(3)).map(([low, high]) => low + (high << 28));
  fc.assert(
    fc.property(fc.array(fc.tuple(key, fc.option(fc.nat(), { freq: 3 })), { size: "large" }), (steps) => {
      const [index, model] = [new HashIndex(), new Map()];
      for (const [hash, value] of steps) {
        for (const map of [index, model]) value === null ? map.delete(hash) : map.set(hash, value);
      }
      expect(steps.map(([hash]) => index.get(hash))).toEqual(steps.map(([hash]) => model.get(hash) ?? ABSENT));
      expect(index.size).toBe(model.size);
    }),
  );
});

test.if(FULL)("a full store keeps what is read, and drops the oldest of the rest", () => {
  const { add, read, memory } = startStore();
  const textOf = (hash) => String(hash).padEnd(hash % 100 === 0 ? 100_000 : 4000);
  for (let hash = 0; hash < 45_000; hash++) {
    add(hash, textOf(hash));
    if (hash % 1000 === 1) expect([read(0), read(1)]).toEqual([textOf(0), textOf(1)]);
  }
  expect(memory()).toBeWithin(95_000_000, 100_000_001);
  expect([read(2), read(100), read(30_001)]).toEqual([undefined, undefined, textOf(30_001)]);
});

test("rewriting some entries pushes out no others", () => {
  const { add, read } = startStore();
  const value = "x".repeat(10_000);
  for (let hash = 1; hash < 1500; hash++) {
    add(hash, "rare");
    for (let i = 0; i < 10; i++) add(0, value);
  }
  expect(read(1)).toBe("rare");
});

test("a reply on its way outlives its entry, and expired entries give their memory back", () => {
  const { store, add, memory } = startStore();
  for (let hash = 0; hash < 5000; hash++) add(hash, `value ${hash}`, 0);
  const entry = store.get(7);
  const reply = entry.use();
  store.sweep();
  expect([store.get(7), entry.isKept, memory()]).toEqual([null, false, 0]);
  for (let hash = 0; hash < 5000; hash++) add(hash, "other");
  expect(reply.text).toBe("value 7");
});
