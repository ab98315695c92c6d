import { Connection, encode } from "./connection.ts";

export interface Dataset {
  prefix: string;
  keys: number;
  valueBytes: number;
  database?: number;
}

export function smallValues(shrink: number): Dataset {
  return { prefix: "key:", keys: Math.ceil(100_000 / shrink), valueBytes: 64 };
}

/** The name that redis-benchmark makes of `__rand_int__`. */
export function keyName({ prefix }: Dataset, index: number): string {
  return prefix + String(index).padStart(12, "0");
}

export function valueText({ valueBytes }: Dataset): string {
  return "x".repeat(valueBytes);
}

/** Writes through the endpoint under test, which alone knows where each key belongs, and reads one key back. */
export async function preload(port: number, dataset: Dataset): Promise<void> {
  using connection = await Connection.open(port);
  if (dataset.database) await connection.call("SELECT", String(dataset.database));
  const value = valueText(dataset);
  // Larger batches would leave some proxies with buffers that count in every later peak of memory.
  const batchKeys = Math.min(50, Math.ceil(2 ** 18 / dataset.valueBytes));
  for (let first = 0; first < dataset.keys; first += batchKeys) {
    const batch = Array.from({ length: Math.min(batchKeys, dataset.keys - first) }, (_, i) =>
      encode(["SET", keyName(dataset, first + i), value]),
    );
    await connection.send(Buffer.concat(batch), batch.length);
  }
  expectBytes(await connection.send(encode(["GET", keyName(dataset, 0)]), 1), dataset.valueBytes);
}

export function expectBytes({ valueBytes }: { valueBytes: number }, expected: number): void {
  if (valueBytes !== expected) throw new Error(`the replies held ${valueBytes} bytes of values, not ${expected}`);
}
