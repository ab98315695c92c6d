import type { Address } from "./connection.ts";
import { type Replication, readReplication } from "./info.ts";
import { type Peer, type Peers, problemsOf } from "./peer.ts";
import { ReplicaGroup } from "./replica-group.ts";
import { SetupError, type ShardLayout, type Source } from "./source.ts";

/** How long a primary must be gone before a replica that someone promoted is taken for its successor. */
const GONE_MS = 1000;

/** A primary with any number of replicas, and nothing that elects a new one. It follows what the operator does. */
export class StandaloneSource implements Source {
  readonly #peers: Peers;
  readonly #seeds: Address[];
  readonly #group: ReplicaGroup;
  #silentSince: number | undefined;

  constructor(peers: Peers, seeds: Address[]) {
    this.#peers = peers;
    this.#seeds = seeds;
    this.#group = new ReplicaGroup(peers);
  }

  get shards(): ShardLayout[] {
    return this.#group.shards;
  }

  async refresh(): Promise<void> {
    const current = this.#group.primary;
    if (current === undefined) return this.#discover();
    const survey = await this.#group.survey(this.#silentSince === undefined ? [] : this.#seeds);
    if (survey.has(current)) {
      this.#silentSince = undefined;
      const primary = await this.#follow(current, survey);
      return this.#group.update(primary ?? current, primary !== undefined, survey);
    }
    this.#silentSince ??= performance.now();
    const successor = performance.now() - this.#silentSince < GONE_MS ? undefined : await this.#successor(survey);
    if (successor === undefined) throw new Error(problemsOf([current]));
    this.#silentSince = undefined;
    await this.#group.update(successor, true, survey);
  }

  async #discover(): Promise<void> {
    const survey = await this.#group.survey(this.#seeds);
    const primaries = await this.#primariesOf([...survey.keys()], survey);
    if (primaries.length > 1) {
      const names = primaries.map(({ name }) => name).join(" and ");
      throw new SetupError(`${names} are separate primaries: every backend must belong to one cluster or one primary`);
    }
    const primary = primaries.at(0);
    if (primary === undefined) {
      const upstreams = [...survey.values()].flatMap(({ upstream }) => (upstream ? this.#peers.at(upstream) : []));
      const silent = [...this.#seeds.map((seed) => this.#peers.at(seed)), ...upstreams].filter((p) => !survey.has(p));
      throw new Error(`no primary answers: ${problemsOf([...new Set(silent)]) || "the replicas follow each other"}`);
    }
    if (survey.get(primary)?.loading) throw new Error(`${primary.name} is loading its data`);
    await this.#group.update(primary, true, survey);
  }

  /** The one primary that carries on the lost primary's data. */
  async #successor(survey: Map<Peer, Replication>): Promise<Peer | undefined> {
    const heirs = (await this.#primariesOf([...survey.keys()], survey)).filter((peer) => {
      const report = survey.get(peer);
      return report?.formerHistory === this.#group.history;
    });
    return heirs.length === 1 ? heirs[0] : undefined;
  }

  async #primariesOf(nodes: Peer[], survey: Map<Peer, Replication>): Promise<Peer[]> {
    // By run id, because one server can have several addresses.
    const primaries = new Map<string | undefined, Peer>();
    for (const node of nodes) {
      const primary = await this.#follow(node, survey);
      if (primary && !primaries.has(primary.identity.run_id)) primaries.set(primary.identity.run_id, primary);
    }
    return [...primaries.values()];
  }

  /** Walks up the chain of replication, and adds what it learns to `survey`. */
  async #follow(start: Peer, survey: Map<Peer, Replication>): Promise<Peer | undefined> {
    const visited = new Set<Peer>();
    for (let peer = start; !visited.has(peer); ) {
      visited.add(peer);
      const report = survey.get(peer) ?? (await peer.ask(readReplication));
      if (report === undefined) return undefined;
      survey.set(peer, report);
      if (report.upstream === undefined) return peer;
      peer = this.#peers.at(report.upstream);
    }
    return undefined;
  }
}
