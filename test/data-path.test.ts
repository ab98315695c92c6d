import { expect, test } from "bun:test";
import { encode } from "./support/connection.ts";
import { startProxy } from "./support/proxy.ts";
import { startStandalone } from "./support/servers.ts";
import { until } from "./support/until.ts";

test("a client that writes a pipeline and hangs up unread has all of it run, and is then forgotten", async () => {
  await using server = await startStandalone();
  await using proxy = await startProxy(server);
  const client = await proxy.connect();
  const commands = (encode(["INCR", "n"]).repeat(50) + encode(["SELECT", 0])).repeat(12);
  client.socket.write(commands, () => client.close());
  await client.closed;
  using observer = await proxy.connect();
  await until(async () => (await observer.info("clients")).connected_clients === 1);
  expect(await observer.call("GET", "n")).toBe("600");
});
