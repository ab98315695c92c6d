import { log } from "./log.ts";
import type { Scrape } from "./prometheus.ts";

export interface Observed {
  /** Why clients should not be sent here, or null when they should. */
  whyNotReady(): string | null;
  scrape(): Promise<Scrape>;
}

/** Serves /metrics, /healthz and /readyz on the calling thread. */
export function serveMetrics(hostname: string, port: number, observed: Observed): Bun.Server<undefined> {
  const routes = {
    "/healthz": () => new Response("ok\n"),
    "/readyz": () => {
      const reason = observed.whyNotReady();
      return new Response(`${reason ?? "ready"}\n`, { status: reason === null ? 200 : 503 });
    },
    // Loaded by the first scrape, so a proxy that only answers probes does not pay for it.
    "/metrics": async () => (await import("./prometheus.ts")).renderMetrics(await observed.scrape()),
  };
  try {
    return Bun.serve({
      hostname,
      port,
      routes,
      development: false,
      reusePort: false,
      maxRequestBodySize: 1024,
      fetch: () => new Response("try /metrics, /healthz or /readyz\n", { status: 404 }),
      error(cause) {
        log.error({ err: cause }, "cannot render the metrics");
        return new Response("see the proxy's log\n", { status: 500 });
      },
    });
  } catch (cause) {
    throw new Error(`cannot serve metrics on ${hostname}, port ${port}: ${(cause as Error).message}`);
  }
}
