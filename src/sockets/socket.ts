import { Chunk } from "../resp/chunk.ts";
import type { Writable } from "../resp/outbox.ts";

/** What a connection needs of its socket. Bun's own has it, and so has a `DirectSocket`. */
export interface Socket extends Writable {
  pause(): void;
  resume(): void;
  /** Closes the sending half. */
  shutdown(): void;
  close(): void;
  /** Closes with a reset, so that bytes still in the kernel's buffer are never delivered. */
  terminate(): void;
}

export interface SocketOwner {
  /** The bytes stay as they are only until it returns, or for as long as it holds the chunk. */
  onData(chunk: Chunk, start: number, end: number): void;
  /** There may be room to write again. */
  onDrain(): void;
  /** The peer has closed its sending half. */
  onPeerClosed(): void;
  onSocketClosed(cause?: string): void;
  /** One of the other handlers threw. */
  onError(thrown: unknown): void;
}

/** Handlers for a socket of Bun's whose `data` is its owner, once it has one. */
export const toOwner = {
  data({ data: owner }, bytes): void {
    const chunk = new Chunk(bytes);
    owner?.onData(chunk, 0, bytes.length);
    chunk.release();
  },
  drain: ({ data: owner }) => owner?.onDrain(),
  end: ({ data: owner }) => owner?.onPeerClosed(),
  close: ({ data: owner }, cause) => owner?.onSocketClosed(cause?.message),
  error: ({ data: owner }, thrown) => owner?.onError(thrown),
} satisfies Bun.SocketHandler<SocketOwner | undefined>;

/** For TLS, and wherever the worker has no loop of its own. The socket must have the handlers above. */
export function leaveWithBun(socket: Bun.Socket<SocketOwner | undefined>, owner: SocketOwner): Socket {
  socket.data = owner;
  return socket;
}
