// What job libraries rely on when several processes share their lists. The lists a, b and c are on three shards.
import { expect } from "bun:test";
import { until } from "../support/until.ts";
import { blockedIn, untilBlocked } from "../support/waiting.ts";
import { openIoredis } from "./ioredis.ts";

const LISTS = ["a", "b", "c"];

export const consumers = {
  async "that compete get each job once"({ url }) {
    using producer = openIoredis(url);
    const done = [];
    const consume = async () => {
      using client = openIoredis(url);
      for (;;) {
        const [list, job] = await client.brpop(...LISTS, "quit", 0);
        if (list === "quit") return;
        done.push(job);
      }
    };
    const running = [consume(), consume(), consume()];
    const jobs = Array.from({ length: 90 }, (_, i) => `job ${i}`);
    await Promise.all(jobs.map((job, i) => producer.lpush(LISTS[i % 3], job)));
    await until(() => done.length >= jobs.length);
    await producer.lpush("quit", 1, 2, 3);
    await Promise.all(running);

    expect(done.sort()).toEqual(jobs.sort());
    expect(await producer.exists(...LISTS)).toBe(0);
  },

  async "that have left take no job"(proxy) {
    await untilBlocked(proxy, 0);
    (await blockedIn(proxy, "BRPOP a b c 0")).close();
    await untilBlocked(proxy, 0);
    using client = openIoredis(proxy.url);
    for (const list of LISTS) await client.lpush(list, `job of ${list}`);

    for (const list of LISTS) expect(await client.brpop(...LISTS, 10)).toEqual([list, `job of ${list}`]);
  },
};
