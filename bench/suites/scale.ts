import { compare, type Entry } from "../compare.ts";
import { Connection, encode, openMany } from "../connection.ts";
import { expectBytes, keyName, smallValues } from "../dataset.ts";
import { mixedLoad, uniform } from "../loads.ts";
import { cpuSeconds } from "../processes.ts";
import type { Finding } from "../results.ts";
import type { Endpoint, Row, Stage } from "../stage.ts";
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

interface Job {
  label: string;
  request: Buffer;
  replyBytes: number;
  /** What the time in milliseconds is divided by, to give `unit`. */
  size: number;
  unit: string;
}

/** Sends a request five times. The proxy's CPU time tells its cost from the shards'. */
async function timeJob(proxy: Endpoint, { label, request, replyBytes, size, unit }: Job): Promise<Finding[]> {
  using connection = await Connection.open(proxy.port);
  const elapsed: number[] = [];
  const cpu: number[] = [];
  while (elapsed.length < 5) {
    const before = cpuSeconds(proxy.pids);
    elapsed.push(await milliseconds(async () => expectBytes(await connection.send(request, 1), replyBytes)));
    cpu.push((cpuSeconds(proxy.pids) - before) * 1000);
  }
  return [
    { what: `Elapsed, ${label}`, value: median(elapsed) / size, unit },
    { what: `Proxy CPU, ${label}`, value: median(cpu) / size, unit },
  ];
}

/** A cold start would make the smallest size look dear, and so hide a cost that grows. */
async function warmUp({ settings }: Stage, proxy: Endpoint, requests: Buffer[]): Promise<void> {
  using connection = await Connection.open(proxy.port);
  const deadline = performance.now() + settings.warmUp * 1000;
  while (performance.now() < deadline) for (const request of requests) await connection.send(request, 1);
}

/** Puts each series together, from its smallest size to its largest. */
function inSeries(findings: Finding[]): Finding[] {
  return [...Map.groupBy(findings, ({ what }) => what.split(" of ")[0]).values()].flat();
}

const valueSize: Row = {
  id: "value-size",
  title: "One request, by value size",
  async run(stage) {
    const proxy = await stage.slotless("proxy");
    await warmUp(stage, proxy, [encode(["SET", "large", Buffer.alloc(MEBIBYTE, "x")]), encode(["GET", "large"])]);
    const findings: Finding[] = [];
    for (const bytes of [1, 8, 64, 512].map((size) => stage.shrunk(size * MEBIBYTE))) {
      const per = { size: bytes / MEBIBYTE, unit: "ms/MiB" };
      const amount = `${Number(per.size.toPrecision(3))} MiB`;
      const set = encode(["SET", "large", Buffer.alloc(bytes, "x")]);
      const get = encode(["GET", "large"]);
      findings.push(...(await timeJob(proxy, { label: `SET of ${amount}`, request: set, replyBytes: 0, ...per })));
      findings.push(...(await timeJob(proxy, { label: `GET of ${amount}`, request: get, replyBytes: bytes, ...per })));
    }
    return { findings: inSeries(findings) };
  },
};

const mgetSize: Row = {
  id: "mget-size",
  title: "One request, by keys",
  async run(stage) {
    const proxy = await stage.slotless("proxy");
    const dataset = smallValues(stage.settings.shrink);
    await stage.preload(proxy, dataset);
    const keysOf = (length: number) => Array.from({ length }, (_, index) => keyName(dataset, index % dataset.keys));
    await warmUp(stage, proxy, [encode(["MGET", ...keysOf(1000)])]);
    const findings: Finding[] = [];
    for (const length of [1000, 10_000, 100_000, 1_000_000].map(stage.shrunk)) {
      const job = {
        label: `MGET of ${length.toLocaleString("en-US")}`,
        request: encode(["MGET", ...keysOf(length)]),
        replyBytes: length * dataset.valueBytes,
        size: length / 1000,
        unit: "µs/key",
      };
      findings.push(...(await timeJob(proxy, job)));
    }
    return { findings: inSeries(findings) };
  },
};

export const scale: Row[] = [clients, shards, workers, valueSize, mgetSize];
