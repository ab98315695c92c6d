import type { Socket } from "bun";

const CRLF = Buffer.from("\r\n");
const KEPT_BYTES = 64 * 1024;
const PATIENCE_MS = 60_000;

export function encode(words: (string | Buffer)[]): Buffer {
  const parts: Buffer[] = [];
  let text = `*${words.length}\r\n`;
  for (const word of words) {
    text += `$${word.length}\r\n`;
    if (typeof word === "string") {
      text += `${word}\r\n`;
    } else {
      parts.push(Buffer.from(text), word, CRLF);
      text = "";
    }
  }
  return Buffer.concat([...parts, Buffer.from(text)]);
}

export interface Answer {
  /** The summed length of all bulk strings. */
  valueBytes: number;
  /** The first chunks, as they came. */
  head: Buffer[];
}

interface Exchange extends Answer {
  unsent: Buffer;
  owed: number;
  received: number;
  resolve(answer: Answer): void;
  reject(error: Error): void;
}

/**
 * A RESP2 client with one batch in flight, which counts replies without building them. An error or a nil fails the batch.
 * It sends no handshake, which twemproxy would refuse.
 */
export class Connection implements Disposable {
  #socket: Socket | undefined;
  #exchange: Exchange | undefined;
  #partialLine = "";
  #bulkLeft = 0;

  static async open(port: number): Promise<Connection> {
    const connection = new Connection();
    connection.#socket = await Bun.connect({
      hostname: "127.0.0.1",
      port,
      socket: {
        data: (_, chunk) => connection.#read(chunk),
        drain: () => connection.#write(),
        close: () => connection.#fail("the connection was closed"),
        timeout: () => connection.#fail("no reply came"),
      },
    });
    return connection;
  }

  send(requests: Buffer, replies: number): Promise<Answer> {
    return new Promise((resolve, reject) => {
      this.#exchange = { unsent: requests, owed: replies, received: 0, valueBytes: 0, head: [], resolve, reject };
      this.#socket?.timeout(PATIENCE_MS / 1000);
      this.#write();
    });
  }

  /** Gives a short reply as raw RESP. */
  async call(...words: string[]): Promise<string> {
    return Buffer.concat((await this.send(encode(words), 1)).head).toString("latin1");
  }

  [Symbol.dispose](): void {
    this.#socket?.terminate();
  }

  #write(): void {
    const exchange = this.#exchange;
    if (!exchange || exchange.unsent.length === 0) return;
    const written = this.#socket?.write(exchange.unsent) ?? -1;
    if (written < 0) this.#fail("the connection was closed");
    else exchange.unsent = exchange.unsent.subarray(written);
  }

  #read(chunk: Buffer): void {
    const exchange = this.#exchange;
    if (!exchange) return;
    if (exchange.received < KEPT_BYTES) exchange.head.push(chunk);
    exchange.received += chunk.length;

    let at = 0;
    while (at < chunk.length) {
      if (this.#bulkLeft > 0) {
        const skipped = Math.min(this.#bulkLeft, chunk.length - at);
        at += skipped;
        this.#bulkLeft -= skipped;
        if (this.#bulkLeft === 0) exchange.owed--;
        continue;
      }
      const end = chunk.indexOf(10, at);
      if (end < 0) {
        this.#partialLine += chunk.toString("latin1", at);
        break;
      }
      this.#readLine(exchange, this.#partialLine + chunk.toString("latin1", at, end));
      this.#partialLine = "";
      at = end + 1;
    }
    if (exchange.owed > 0) return;
    this.#exchange = undefined;
    exchange.resolve(exchange);
  }

  #readLine(exchange: Exchange, line: string): void {
    const size = Number(line.slice(1));
    if (line[0] === "-") this.#fail(`error reply: ${line.slice(1).trim()}`);
    else if (line[0] !== "$" && line[0] !== "*") exchange.owed--;
    else if (size < 0) this.#fail("a read missed");
    else if (line[0] === "*") exchange.owed += size - 1;
    else {
      this.#bulkLeft = size + CRLF.length;
      exchange.valueBytes += size;
    }
  }

  #fail(cause: string): void {
    this.#exchange?.reject(new Error(cause));
    this.#exchange = undefined;
  }
}

/** Opens them in waves that fit any listen backlog, and has each answered once. */
export async function openMany(port: number, count: number, owner: AsyncDisposableStack): Promise<Connection[]> {
  const connections: Connection[] = [];
  while (connections.length < count) {
    const wave = Array.from({ length: Math.min(100, count - connections.length) }, async () => {
      const connection = owner.use(await Connection.open(port));
      await connection.call("PING");
      return connection;
    });
    connections.push(...(await Promise.all(wave)));
  }
  return connections;
}

export async function callOnce(port: number, ...words: string[]): Promise<string> {
  using connection = await Connection.open(port);
  return await connection.call(...words);
}

/** Reads `name:number` from INFO or QUERYCACHE INFO. */
export function field(info: string, name: string): number {
  const value = info.match(new RegExp(`^${name}:([\\d.]+)`, "m"))?.[1];
  if (value === undefined) throw new Error(`the reply has no ${name}: ${info.slice(0, 200)}`);
  return Number(value);
}
