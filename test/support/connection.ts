// A RESP client that shares no code with the proxy. Strings are latin1 both ways: one character is one byte.
import { once } from "node:events";
import net from "node:net";
import tls from "node:tls";

export class ReplyError extends Error {}

export function encode(command) {
  const bulks = command.map((arg) => (Buffer.isBuffer(arg) ? arg.toString("latin1") : String(arg)));
  return `*${bulks.length}\r\n${bulks.map((bulk) => `$${bulk.length}\r\n${bulk}\r\n`).join("")}`;
}

/** A command is an array of arguments, or a string of words. */
export function words(command) {
  return typeof command === "string" ? command.split(" ") : command;
}

/** The reply at `start` as `{ type, raw, text, items }`, or as the length that `input` must reach to get further. */
export function parse(input, start = 0) {
  const lineEnd = input.indexOf("\r\n", start);
  if (lineEnd < 0) return input.length + 1;
  const type = input[start];
  let text = input.slice(start + 1, lineEnd);
  let end = lineEnd + 2;
  let items: unknown[] | undefined;
  if ("$=!*~>%".includes(type) && text === "-1") {
    text = null;
  } else if ("$=!".includes(type)) {
    end += Number(text) + 2;
    if (end > input.length) return end;
    if (!input.startsWith("\r\n", end - 2)) throw new Error(`a bulk string of ${text} bytes does not end in CRLF`);
    text = input.slice(lineEnd + 2, end - 2);
  } else if ("*~>%|".includes(type)) {
    items = [];
    const count = { "%": text * 2, "|": text * 2 + 1 }[type] ?? Number(text);
    while (items.length < count) {
      const item = parse(input, end);
      if (typeof item === "number") return item;
      items.push(item);
      end += item.raw.length;
    }
  } else if (!"+-:,(#_".includes(type)) {
    throw new Error(`not RESP: ${JSON.stringify(input.slice(start, start + 80))}`);
  }
  return { type, raw: input.slice(start, end), text, items };
}

/** Maps become objects, sets and pushes arrays, and errors ReplyErrors. */
export function decode({ type, text, items }) {
  if (type === "_" || text === null) return null;
  if (type === "-" || type === "!") return new ReplyError(text);
  if (type === ":") return Number.isSafeInteger(Number(text)) ? Number(text) : BigInt(text);
  if (type === "(") return BigInt(text);
  if (type === ",") return Number(text.replace("inf", "Infinity"));
  if (type === "#") return text === "t";
  if (type === "=") return text.slice(4);
  if (type === "|") return decode(items.at(-1));
  if (type === "%") return Object.fromEntries(chunk(items.map(decode), 2));
  return items ? items.map(decode) : text;
}

export function chunk(items, size) {
  return Array.from({ length: Math.ceil(items.length / size) }, (_, i) => items.slice(i * size, (i + 1) * size));
}

/** The fields of an INFO reply. Those that look like numbers are numbers. */
export function parseInfo(text) {
  const fields = [...text.matchAll(/^([^#:\r\n]+):(.*?)\r?$/gm)];
  return Object.fromEntries(fields.map(([, name, value]) => [name, /^-?\d+(\.\d+)?$/.test(value) ? +value : value]));
}

/** Replies that have arrived, or readers that wait for one, in order. */
class Mailbox {
  #slots = new Map();
  #put = 0;
  #taken = 0;
  #failure;

  get unread() {
    return [...this.#slots].filter(([index]) => index >= this.#taken).map(([, reply]) => reply);
  }

  put(reply) {
    const index = this.#put++;
    if (index >= this.#taken) return void this.#slots.set(index, reply);
    this.#slots.get(index).resolve(reply);
    this.#slots.delete(index);
  }

  take() {
    const index = this.#taken++;
    if (index < this.#put) {
      const reply = this.#slots.get(index);
      this.#slots.delete(index);
      return Promise.resolve(reply);
    }
    if (this.#failure) return Promise.reject(this.#failure);
    return new Promise((resolve, reject) => this.#slots.set(index, { resolve, reject }));
  }

  fail(error) {
    this.#failure ??= error;
    for (let index = this.#put; index < this.#taken; index++) this.#slots.get(index)?.reject(this.#failure);
  }
}

export class Connection {
  /** The node:net socket, for pause(), resume(), end() and resetAndDestroy(). */
  socket;
  /** Resolves when the connection has closed, with the bytes of all replies that nobody read. */
  closed;
  /** Every RESP3 push so far, decoded. */
  pushes = [];
  #replies = new Mailbox();
  #pushes = new Mailbox();
  #input = "";
  #needed = 1;

  constructor(socket) {
    this.socket = socket;
    socket.on("data", (data) => this.#receive(data.toString("latin1")));
    socket.on("error", (error) => this.#fail(new Error(`connection closed: ${error.message}`)));
    this.closed = new Promise((resolve) => {
      socket.on("close", () => {
        this.#fail(new Error("connection closed"));
        resolve(this.#replies.unread.map((reply) => reply.raw).join("") + this.#input);
      });
    });
  }

  #receive(text) {
    this.#input += text;
    if (this.#input.length < this.#needed) return;
    let offset = 0;
    try {
      let reply = parse(this.#input);
      for (; typeof reply !== "number"; reply = parse(this.#input, offset)) {
        offset += reply.raw.length;
        if (reply.type === ">") this.pushes.push(decode(reply));
        (reply.type === ">" ? this.#pushes : this.#replies).put(reply);
      }
      this.#needed = reply - offset;
      this.#input = this.#input.slice(offset);
    } catch (error) {
      this.#fail(error);
      this.socket.destroy();
    }
  }

  #fail(error) {
    this.#replies.fail(error);
    this.#pushes.fail(error);
  }

  /** The decoded reply. An error reply is thrown. */
  async call(...command) {
    this.send(...command);
    const value = await this.read();
    if (value instanceof ReplyError) throw value;
    return value;
  }

  /** The reply's exact bytes. */
  raw(...command) {
    this.send(...command);
    return this.readRaw();
  }

  /** Sends all in one write. Error replies are values here. */
  async pipeline(commands) {
    return (await this.#exchange(commands)).map(decode);
  }

  async rawPipeline(commands) {
    return (await this.#exchange(commands)).map((reply) => reply.raw);
  }

  #exchange(commands) {
    this.write(commands.map((command) => encode(words(command))).join(""));
    return Promise.all(commands.map(() => this.#replies.take()));
  }

  async info(...sections) {
    return parseInfo(await this.call("INFO", ...sections));
  }

  send(...command) {
    this.write(encode(command));
  }

  write(bytes) {
    this.socket.write(bytes, "latin1");
  }

  /** The next reply that is not a RESP3 push. */
  async read() {
    return decode(await this.#replies.take());
  }

  async readRaw() {
    return (await this.#replies.take()).raw;
  }

  async readPush() {
    return decode(await this.#pushes.take());
  }

  async readRawPush() {
    return (await this.#pushes.take()).raw;
  }

  close() {
    this.socket.destroy();
  }

  [Symbol.dispose]() {
    this.close();
  }
}

/** Connects to `{ port, host }` or `{ path }`, and sends AUTH, HELLO and SELECT only as far as the options ask. */
export async function connect({ protocol = 2, db = 0, username, password, tls: secure, ...address }) {
  const target = address.path ? { path: address.path } : { host: address.host ?? "127.0.0.1", port: address.port };
  const socket = secure ? tls.connect({ ...target, ...secure }) : net.connect(target);
  socket.setNoDelay(true);
  const connection = new Connection(socket);
  await once(socket, secure ? "secureConnect" : "connect");
  try {
    if (password) await connection.call("AUTH", ...(username ? [username] : []), Buffer.from(password));
    if (protocol !== 2) await connection.call("HELLO", protocol);
    if (db !== 0) await connection.call("SELECT", db);
  } catch (error) {
    connection.close();
    throw error;
  }
  return connection;
}
