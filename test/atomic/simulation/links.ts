// Connections, with the promises of backend/link.ts and backend/shared-link.ts.
import { notRun, outcomeUnknown } from "../../../src/backend/failures.ts";
import { encoded } from "../../../src/resp/replies.ts";
import { Pipe } from "./scheduler.ts";

const SWEEP_MS = 50;

function wordsOf(command) {
  if (Array.isArray(command))
    return command.map((arg) => (typeof arg === "object" ? arg.toString("latin1") : `${arg}`));
  const text = command.toString("latin1");
  const words = [];
  for (let at = text.indexOf("\n") + 1; at < text.length; ) {
    const start = text.indexOf("\n", at) + 1;
    const end = start + Number(text.slice(at + 1, start - 2));
    words.push(text.slice(start, end));
    at = end + 2;
  }
  return words;
}

/** A request is `{ commands, block, asking, read, onReply }`. */
export class Connection {
  name = "";
  channels = [];
  /** At the worker's end. The node's may stay open for long after. */
  closed = false;
  /** The requests that are not answered. */
  owed = [];
  onMessage = null;

  constructor(host, node, onClose) {
    const { world } = host;
    Object.assign(this, { host, node, onClose, id: ++world.connectionsMade });
    this.toNode = new Pipe(world, node);
    this.toWorker = new Pipe(world, host);
    host.connections.add(this);
    this.toNode.push(() => (node.down ? this.kill() : node.connections.add(this)));
  }

  send(request) {
    const { host, node } = this;
    this.owed.push(request);
    this.toNode.push(() => {
      if (!node.connections.has(this)) return;
      const commands = request.commands.map(wordsOf);
      const reply = node.run(this, commands, request.block, request.asking);
      this.#tell(() => this.owed.shift().onReply(encoded(reply)));
      host.world.onCommand(this, commands, reply);
    });
  }

  hear(message) {
    this.#tell(() => this.onMessage(message));
  }

  /** By the node: what it has not read never runs, and what it has not written is lost. */
  kill() {
    const { scheduler } = this.host.world;
    this.node.connections.delete(this);
    this.toNode.cut();
    if (scheduler.chance(0.5)) this.toWorker.cut(scheduler.between(0, 1));
    this.#tell(() => this.close());
  }

  /** By the worker. */
  close() {
    if (this.closed) return;
    this.hangUp();
    this.onClose(this.owed.splice(0));
  }

  /** The node still runs what has reached it. */
  hangUp() {
    const { scheduler } = this.host.world;
    this.closed = true;
    this.host.connections.delete(this);
    if (scheduler.chance(0.3)) this.toNode.cut(scheduler.between(0, 2));
    this.toNode.push(() => this.node.connections.delete(this));
  }

  #tell(work) {
    this.toWorker.push(() => this.closed || work());
  }
}

/** The link that a worker's calls to one node share in one protocol. It reconnects by itself. */
export class DataLink {
  downSince = 0;
  #connection;
  /** Null once the connection is ready. */
  #unwritten;
  #overdue = [];

  constructor(host, node) {
    this.host = host;
    this.node = node;
    this.#connect();
  }

  send(request) {
    if (this.#unwritten === null) this.#connection.send(request);
    else this.#unwritten.push(request);
  }

  /** Its node has a new permit. */
  renew() {
    for (const connection of this.#overdue.splice(0)) connection.close();
    const connection = this.#connection;
    if ((this.#unwritten ?? connection.owed).length > 0) return connection.close();
    if (this.#unwritten !== null) return;
    connection.hangUp();
    this.#connect();
  }

  /** The node is slow: its writes are still waited for, and later calls take a new connection. */
  setAside() {
    const connection = this.#connection;
    if (this.#unwritten !== null || connection.owed.every(({ read }) => read)) return;
    this.#overdue.push(connection);
    this.downSince ||= this.host.now();
    this.#connect();
    for (const [at, request] of connection.owed.entries()) {
      if (!request.read) continue;
      connection.owed[at] = { read: true, onReply() {} };
      request.onReply(notRun(`${this.node.label} is slow`));
    }
  }

  #connect() {
    const { host, node } = this;
    const permit = host.permits.get(node);
    const name = permit.nameLink();
    const connection = new Connection(host, node, (owed) => {
      const written = owed.filter((request) => request !== hello);
      const cause = `lost the link to ${node.label}`;
      const unwritten = connection === this.#connection ? this.#reconnect() : [];
      if (written.some(({ read }) => !read)) host.gates.onLinkLost(node, name);
      for (const { read, onReply } of written) onReply(read ? notRun(cause) : outcomeUnknown(cause));
      for (const { onReply } of unwritten) onReply(notRun(cause));
    });
    const hello = {
      commands: [["HELLO", name]],
      onReply: async () => {
        const holds = await permit.confirm();
        if (connection.closed) return;
        if (!holds || permit !== host.permits.get(node)) return connection.close();
        for (const request of this.#unwritten) connection.send(request);
        this.#unwritten = null;
        if (this.downSince === 0) return;
        this.downSince = 0;
        host.router.releaseAll();
      },
    };
    this.#connection = connection;
    this.#unwritten = [];
    connection.send(hello);
  }

  /** Gives the requests that never left. */
  #reconnect() {
    const unwritten = this.#unwritten ?? [];
    const isFirstFailure = this.downSince === 0;
    this.downSince ||= this.host.now();
    this.#unwritten = [];
    if (!this.host.primaries().includes(this.node)) return unwritten;
    if (isFirstFailure) this.#connect();
    else this.host.after(SWEEP_MS, () => this.#connect());
    return unwritten;
  }
}
