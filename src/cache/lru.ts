export interface LruItem<Self> {
  readonly hash: number;
  /** What it costs, in bytes. In a list, only `addWeight` may change it. */
  weight: number;
  newer: Self | null;
  older: Self | null;
}

/** One shard of the cache: items by hash, in order of use. */
export class Lru<Item extends LruItem<Item>> {
  weight = 0;
  oldest: Item | null = null;
  #newest: Item | null = null;
  readonly #byHash = new Map<number, Item>();

  get(hash: number): Item | undefined {
    return this.#byHash.get(hash);
  }

  values(): Iterable<Item> {
    return this.#byHash.values();
  }

  /** No item with the same hash may be present. */
  add(item: Item): void {
    this.#byHash.set(item.hash, item);
    this.weight += item.weight;
    this.#link(item);
  }

  touch(item: Item): void {
    if (item === this.#newest) return;
    this.#unlink(item);
    this.#link(item);
  }

  has(item: Item): boolean {
    return item.newer !== null || item === this.#newest;
  }

  addWeight(item: Item, weight: number): void {
    item.weight += weight;
    this.weight += weight;
  }

  /** Returns false when the item was not there. */
  remove(item: Item): boolean {
    if (!this.has(item)) return false;
    this.#byHash.delete(item.hash);
    this.weight -= item.weight;
    this.#unlink(item);
    return true;
  }

  #link(item: Item): void {
    item.older = this.#newest;
    if (this.#newest === null) this.oldest = item;
    else this.#newest.newer = item;
    this.#newest = item;
  }

  #unlink(item: Item): void {
    const { older, newer } = item;
    if (older === null) this.oldest = newer;
    else older.newer = newer;
    if (newer === null) this.#newest = older;
    else newer.older = older;
    item.older = item.newer = null;
  }
}
