import { until } from "../../src/cli/local/until.ts";
import { Connection, encode, field, openMany } from "../connection.ts";
import { expectBytes, keyName } from "../dataset.ts";
import { peakMegabytes, residentMegabytes } from "../processes.ts";
import type { Row } from "../stage.ts";
import { milliseconds, percentile } from "../statistics.ts";

const idle: Row = {
  id: "idle",
  title: "10,000 idle clients",
  async run(stage) {
    const proxy = await stage.slotless("proxy", { flags: ["--maxclients", "10100"] });
    const before = residentMegabytes(proxy.pids);
    await openMany(proxy.port, stage.shrunk(10_000), stage.resources);
    const value = residentMegabytes(proxy.pids) - before;
    return { findings: [{ what: "Memory added", value, unit: "MB", atMost: 100 }] };
  },
};

const arrival: Row = {
  id: "arrival",
  title: "5,000 clients at once",
  async run(stage) {
    const proxy = await stage.slotless("proxy");
    const dataset = { prefix: "arrival:", keys: 100, valueBytes: 64 };
    await stage.preload(proxy, dataset);
    const arrive = async (_: unknown, index: number) => {
      const connection = stage.resources.use(await Connection.open(proxy.port));
      const get = encode(["GET", keyName(dataset, index % dataset.keys)]);
      expectBytes(await connection.send(get, 1), dataset.valueBytes);
    };
    const value = await milliseconds(() => Promise.all(Array.from({ length: stage.shrunk(5000) }, arrive)));
    return { findings: [{ what: "Until the last is answered", value, unit: "ms", atMost: 1000 }] };
  },
};

const burst: Row = {
  id: "burst",
  title: "A burst of 330 MB of replies",
  async run(stage) {
    const dataset = { prefix: "burst:", keys: 100, valueBytes: 16 * 1024 };
    await stage.preload(await stage.slotless("loader"), dataset);
    const proxy = await stage.slotless("proxy");
    const connections = await openMany(proxy.port, stage.shrunk(200), stage.resources);
    const before = residentMegabytes(proxy.pids);
    const gets = Buffer.concat(Array.from({ length: dataset.keys }, (_, i) => encode(["GET", keyName(dataset, i)])));
    const answers = await Promise.all(connections.map((connection) => connection.send(gets, dataset.keys)));
    for (const answer of answers) expectBytes(answer, dataset.keys * dataset.valueBytes);
    const quietSeconds = stage.shrunk(10);
    await Bun.sleep(quietSeconds * 1000);
    const findings = [
      { what: "Memory before", value: before, unit: "MB" },
      { what: "Peak memory", value: peakMegabytes(proxy.pids), unit: "MB" },
      { what: `Memory ${quietSeconds} s later`, value: residentMegabytes(proxy.pids), unit: "MB" },
    ];
    return { findings };
  },
};

const wakeUp: Row = {
  id: "wake-up",
  title: "BLPOP across slots",
  async run(stage) {
    const [waiter, pusher] = await openMany((await stage.slotless("proxy")).port, 2, stage.resources);
    const keys = ["{a}list", "{b}list", "{c}list"];
    const times: number[] = [];
    const push = async (key: string) => {
      await until(async () => field(await pusher.call("INFO", "clients"), "blocked_clients") > 0, {
        what: "BLPOP to block",
      });
      // A client may count as blocked before its first tries have come back, and that would not be a wake-up.
      await Bun.sleep(5);
      const sent = performance.now();
      await pusher.call("RPUSH", key, "job");
      return sent;
    };
    for (let i = 0; i < stage.shrunk(200); i++) {
      const popped = waiter.call("BLPOP", ...keys, "10").then(() => performance.now());
      const [woken, sent] = await Promise.all([popped, push(keys[i % keys.length])]);
      times.push(woken - sent);
    }
    const findings = [50, 99].map((percent) => ({
      what: `Push to wake-up, p${percent}`,
      value: percentile(times, percent),
      unit: "ms",
      atMost: 10,
    }));
    return { findings };
  },
};

export const crowds: Row[] = [idle, arrival, burst, wakeUp];
