import { compare, type Entry } from "../compare.ts";
import { Connection, encode, openMany } from "../connection.ts";
import { expectBytes, keyName, smallValues } from "../dataset.ts";
import { mixedLoad, uniform } from "../loads.ts";
import type { Finding } from "../results.ts";
import type { Row } from "../stage.ts";
import { median, milliseconds } from "../statistics.ts";

const MEBIBYTE = 1024 * 1024;

const clients: Row = {
  id: "clients",
  title: "GET, by clients",
  async run(stage) {
    const dataset = smallValues(stage.settings.shrink);
    // redis-benchmark takes seconds to open 5,000 connections, and would count accepting them in every sample.
    const mix = { dataset, pipeline: 1, writeShare: 0, pickKey: uniform(dataset.keys) };
    const entries: Entry[] = [];
    for (const count of [50, 500, 5000].map(stage.shrunk)) {
      const endpoint = await stage.slotless(`${count} clients`);
      await stage.preload(endpoint, dataset);
      entries.push({ endpoint, load: mixedLoad(await openMany(endpoint.port, count, stage.resources), mix) });
    }
    return { contenders: await compare(entries, stage.settings) };
  },
};

const shards: Row = {
  id: "shards",
  title: "GET, pipeline 16, by shards",
  async run(stage) {
    const backend = await stage.cluster({ shards: Math.max(4, stage.shrunk(30)) });
    const endpoints = [
      await stage.slotless("3 shards"),
      await stage.slotless(`${backend.ports.length} shards`, { backend }),
    ];
    const dataset = smallValues(stage.settings.shrink);
    const entries = await stage.entries(endpoints, { command: "GET", pipeline: 16, dataset });
    return { contenders: await compare(entries, stage.settings) };
  },
};

const workers: Row = {
  id: "workers",
  title: "GET, pipeline 16, unpinned",
  unpinned: true,
  async run(stage) {
    const endpoints = [await stage.slotless("1 worker"), await stage.slotless("2 workers", { workers: 2 })];
    const dataset = smallValues(stage.settings.shrink);
    const entries = await stage.entries(endpoints, { command: "GET", pipeline: 16, dataset });
    return { contenders: await compare(entries, stage.settings) };
  },
};

/** Sends a request up to five times, but stops after a second, and gives the median time. */
async function timeRequest(connection: Connection, request: Buffer, valueBytes: number): Promise<number> {
  const times: number[] = [];
  const deadline = performance.now() + 1000;
  do times.push(await milliseconds(async () => expectBytes(await connection.send(request, 1), valueBytes)));
  while (times.length < 5 && performance.now() < deadline);
  return median(times);
}

const valueSize: Row = {
  id: "value-size",
  title: "One request, by value size",
  async run(stage) {
    using connection = await Connection.open((await stage.slotless("proxy")).port);
    const sets: Finding[] = [];
    const gets: Finding[] = [];
    for (const bytes of [1, 8, 64, 512].map((size) => stage.shrunk(size * MEBIBYTE))) {
      const size = bytes / MEBIBYTE;
      const label = `${Number(size.toPrecision(3))} MiB`;
      const set = await timeRequest(connection, encode(["SET", "large", Buffer.alloc(bytes, "x")]), 0);
      const get = await timeRequest(connection, encode(["GET", "large"]), bytes);
      sets.push({ what: `SET of ${label}`, value: set / size, unit: "ms/MiB" });
      gets.push({ what: `GET of ${label}`, value: get / size, unit: "ms/MiB" });
    }
    return { findings: [...sets, ...gets] };
  },
};

const mgetSize: Row = {
  id: "mget-size",
  title: "One MGET, by keys",
  async run(stage) {
    const proxy = await stage.slotless("proxy");
    const dataset = smallValues(stage.settings.shrink);
    await stage.preload(proxy, dataset);
    using connection = await Connection.open(proxy.port);
    const findings: Finding[] = [];
    for (const length of [1000, 10_000, 100_000, 1_000_000].map(stage.shrunk)) {
      const keys = Array.from({ length }, (_, index) => keyName(dataset, index % dataset.keys));
      const time = await timeRequest(connection, encode(["MGET", ...keys]), length * dataset.valueBytes);
      findings.push({ what: `${length.toLocaleString("en-US")} keys`, value: (time * 1000) / length, unit: "µs/key" });
    }
    return { findings };
  },
};

export const scale: Row[] = [clients, shards, workers, valueSize, mgetSize];
