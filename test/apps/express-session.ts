import { expect } from "bun:test";
import { once } from "node:events";
import { RedisStore } from "connect-redis";
import express from "express";
import session from "express-session";
import { openNodeRedis } from "./node-redis.ts";

function basketSite(store) {
  return express()
    .use(session({ store, secret: "test", resave: false, saveUninitialized: false }))
    .get("/add/:item", (request, response) => {
      request.session.basket = [...(request.session.basket ?? []), request.params.item];
      response.json(request.session.basket);
    })
    .get("/basket", (request, response) => response.json(request.session.basket ?? []))
    .get("/leave", (request, response) => request.session.destroy((error) => response.json(error ?? "gone")));
}

function shopper(port) {
  let cookie = "";
  return async (path) => {
    const response = await fetch(`http://127.0.0.1:${port}${path}`, { headers: { cookie, connection: "close" } });
    cookie = response.headers.get("set-cookie")?.split(";")[0] ?? cookie;
    return response.json();
  };
}

export const expressSession = {
  async "stores, touches, destroys, lists and clears sessions"({ url }) {
    using client = await openNodeRedis(url);
    const store = new RedisStore({ client });
    await using server = basketSite(store).listen(0, "127.0.0.1");
    await once(server, "listening");
    const shoppers = Array.from({ length: 15 }, () => shopper(server.address().port));

    for (const [i, visit] of shoppers.entries()) await visit(`/add/item${i}`);
    for (const [i, visit] of shoppers.entries()) {
      await visit("/add/bag");
      expect(await visit("/basket")).toEqual([`item${i}`, "bag"]);
    }
    expect([await shoppers[3]("/leave"), await shoppers[3]("/basket")]).toEqual(["gone", []]);
    expect(await store.all()).toHaveLength(14);
    await store.clear();
    expect(await store.length()).toBe(0);
  },
};
