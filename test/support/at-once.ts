import { encode, words } from "./connection.ts";

/** One list of commands for each client, all sent while the proxy stands still. Gives a promise of each one's last raw reply. */
export async function sendAtOnce(proxy, clients, pipelines) {
  await proxy.freeze();
  const bytesOf = (commands) => Buffer.concat(commands.map((command) => Buffer.from(encode(words(command)))));
  await Promise.all(
    pipelines.map((commands, at) => new Promise((done) => clients[at].socket.write(bytesOf(commands), done))),
  );
  proxy.signal("SIGCONT");
  return pipelines.map(async (commands, at) => {
    for (let left = commands.length; left > 1; left--) await clients[at].readRaw();
    return clients[at].readRaw();
  });
}

export async function atOnce(proxy, clients, pipelines) {
  return Promise.all(await sendAtOnce(proxy, clients, pipelines));
}

export function orders(items) {
  return items.length <= 1
    ? [items]
    : items.flatMap((item) => orders(items.filter((other) => other !== item)).map((rest) => [item, ...rest]));
}
