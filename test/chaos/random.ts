/** A seeded stream of choices. Each name gives its own stream, so one actor's timing does not change another's. */
export class Random {
  #name;
  #drawn = 0;

  constructor(...name) {
    this.#name = name.join(" ");
  }

  below(limit) {
    return Bun.hash.xxHash32(`${this.#name} ${this.#drawn++}`) % limit;
  }

  between(least, most) {
    return least + this.below(most - least + 1);
  }

  pick(items) {
    return items[this.below(items.length)];
  }

  shuffled(items) {
    const rest = [...items];
    return items.map(() => rest.splice(this.below(rest.length), 1)[0]);
  }
}
