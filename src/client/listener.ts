import { dlopen } from "bun:ffi";
import type { Socket, SocketHandler, SocketListener, TLSOptions } from "bun";
import type { ProxyContext } from "../commands/proxy-context.ts";
import { Count } from "../metrics/counters.ts";
import { log } from "../metrics/log.ts";
import { MAX_COUNT, type RequestLimits } from "../resp/request-reader.ts";
import { Client } from "./client.ts";

/** Bun's own backlog of 512 makes part of a crowd of new clients wait for a retransmission. */
const BACKLOG = 8192;
const FULL = "-ERR max number of clients reached\r\n";

type Accepted = Client | undefined;

export interface Admission {
  /** The last client id given by any worker, in shared memory. */
  lastClientId: BigInt64Array;
  /** The most clients that the open-file limit leaves room for. */
  clientCeiling: number;
}

/** Accepts one worker's clients. */
export class Listener {
  readonly #proxy: ProxyContext;
  readonly #admission: Admission;
  readonly #limits: RequestLimits;
  #tcp: SocketListener<Accepted> | null = null;
  #unix: SocketListener<Accepted> | null = null;

  constructor(proxy: ProxyContext, admission: Admission) {
    this.#proxy = proxy;
    this.#admission = admission;
    this.#limits = {
      maxCount: MAX_COUNT,
      get maxLength(): number {
        return proxy.facts.maxBulkLength;
      },
      anonymous: false,
    };
  }

  /** Called again with new certificates, it replaces the listener and keeps its clients. */
  listen(port: number, tls: TLSOptions | undefined): void {
    const { bind: hostname, unix_socket: unix } = this.#proxy.settings;
    const options = { hostname, port, tls, socket: this.#handlers(), allowHalfOpen: true, reusePort: true };
    const listener = Bun.listen<Accepted>(options);
    if (process.platform === "linux") {
      const libc = dlopen("libc.so.6", { listen: { args: ["i32", "i32"], returns: "i32" } });
      libc.symbols.listen((listener as unknown as { fd: number }).fd, BACKLOG);
      libc.close();
    }
    this.#tcp?.stop(false);
    this.#tcp = listener;
    // A Unix socket cannot be shared between threads.
    if (unix !== "" && this.#proxy.workerIndex === 0) {
      this.#unix ??= Bun.listen<Accepted>({ unix, socket: this.#handlers(), allowHalfOpen: true });
    }
  }

  stop(): void {
    this.#tcp?.stop(false);
    this.#unix?.stop(false);
  }

  #handlers(): SocketHandler<Accepted> {
    return {
      open: (socket) => this.#accept(socket),
      data: (socket, chunk) => socket.data?.onData(chunk),
      drain: (socket) => socket.data?.onDrain(),
      end: (socket) => socket.data?.onPeerClosed(),
      close: (socket) => socket.data?.close(),
      error: (socket, cause) => {
        log.error({ err: cause }, "closed a client after an error in the proxy");
        socket.data?.close();
      },
    };
  }

  #accept(socket: Socket<Accepted>): void {
    const { counters, settings, sessions } = this.#proxy;
    // Counted before the check, so that two workers cannot both take the last place.
    counters.add(Count.connected_clients);
    if (counters.total(Count.connected_clients) > Math.min(settings.maxclients, this.#admission.clientCeiling)) {
      counters.add(Count.connected_clients, -1);
      counters.add(Count.rejected_connections_total);
      socket.end(FULL);
      return;
    }
    counters.add(Count.connections_total);
    if (settings.tcp_keepalive > 0) socket.setKeepAlive(true, settings.tcp_keepalive * 1000);
    const id = Number(Atomics.add(this.#admission.lastClientId, 0, 1n)) + 1;
    socket.data = new Client(this.#proxy, id, socket as Socket<Client>, this.#limits);
    sessions.set(id, socket.data.session);
  }
}
