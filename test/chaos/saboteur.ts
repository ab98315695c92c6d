// A relay that makes the mistakes of a faulty proxy, to prove that the checker sees them.
import { once } from "node:events";
import net from "node:net";
import { connect, parse } from "../support/connection.ts";

/**
 * Each takes a command that is outside a transaction, a function that runs commands on the server and gives their
 * replies' bytes, and the connection's own notes. It gives the bytes to answer with, or nothing to leave the command be.
 */
export const MISTAKES = {
  "sends a write again": async (command, run) => command[0] === "APPEND" && (await run(command, command))[0],
  "acknowledges a write that it dropped": (command) => command[0] === "APPEND" && ":8\r\n",
  "says that a write was not run, and runs it": async (command, run) =>
    command[0] === "APPEND" && (await run(command)) && "-ERR shard 0 is down; the command was not run\r\n",
  "answers with the previous reply": async (command, run, notes) =>
    notes.lastReply && (await run(command)) && notes.lastReply,
  "answers a read from an old copy": async (command, run) => {
    const [reply] = command[0] === "GET" ? await run(command) : [];
    const value = reply && parse(reply).text;
    return value?.length > 8 && `$8\r\n${value.slice(0, 8)}\r\n`;
  },
  "lets a write overtake the one before": async (command, run, notes) => {
    const [next] = notes.unread;
    if (command[0] !== "APPEND" || next?.[0] !== "APPEND" || next[1] !== command[1]) return undefined;
    return (await run(notes.unread.shift(), command)).reverse().join("");
  },
};

async function serve(socket, server, mistake, random) {
  using upstream = await server.connect();
  const run = (...commands) => upstream.rawPipeline(commands);
  const notes = { unread: [], lastReply: undefined };
  let input = "";
  let queueing = false;
  for await (const data of socket) {
    input += data.toString("latin1");
    for (let frame = parse(input); typeof frame !== "number"; frame = parse(input)) {
      notes.unread.push(frame.items.map((item) => item.text));
      input = input.slice(frame.raw.length);
    }
    while (notes.unread.length > 0) {
      const command = notes.unread.shift();
      const exposed = !queueing && ["APPEND", "GET"].includes(command[0]) && random.below(4) === 0;
      if (command[0] === "MULTI" || command[0] === "EXEC") queueing = command[0] === "MULTI";
      notes.lastReply = (exposed && (await mistake?.(command, run, notes))) || (await run(command))[0];
      socket.write(notes.lastReply, "latin1");
    }
  }
}

/** Without a mistake it is an honest relay. */
export async function startSaboteur(server, mistake, random) {
  // The client may leave at any moment, which ends its connection's work.
  const listener = net.createServer({ noDelay: true }, (socket) =>
    serve(socket, server, mistake, random).catch(() => socket.destroy()),
  );
  await once(listener.listen(0, "127.0.0.1"), "listening");
  return {
    id: 1,
    mode: { cache: false, splitting: false },
    connect: (options) => connect({ ...options, port: listener.address().port }),
    [Symbol.dispose]: () => listener.close(),
  };
}
