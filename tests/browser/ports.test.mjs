// A link to a port, in a real Chromium. `tests/product/ports/browser.rs` has started the sandbox.

import assert from "node:assert/strict";
import { after, test } from "node:test";

import { browser, open, world } from "./browser.mjs";

after(() => browser.close());

const [own, other] = world.links.map((link) => new URL(link).origin);

const converse = (origin) =>
  new Promise((resolve) => {
    const socket = new WebSocket(origin.replace("https", "wss"));
    socket.onopen = () => socket.send("hello");
    socket.onmessage = ({ data }) => resolve(data);
    socket.onerror = () => resolve("refused");
  });

test("a link admits the browser to one port, and other pages get nothing of that", async () => {
  const page = await open({ javaScriptEnabled: true });
  assert.equal((await page.goto(own)).status(), 403);
  assert.equal((await page.goto(world.links[0])).status(), 200);
  assert.equal(await page.evaluate(async () => (await fetch("/again")).status), 200);
  assert.equal(await page.evaluate(converse, own), "HELLO");
  assert.equal(await page.evaluate(() => document.cookie), "a=1");
  assert.equal((await page.goto(other)).status(), 403);

  const seen = await (await page.goto(world.links[1])).json();
  assert.equal(seen.cookie, undefined);
  assert.equal(await page.evaluate(converse, own), "refused");
  const load = (url) => fetch(url, { mode: "no-cors", credentials: "include" }).then(() => "loaded", () => "refused");
  assert.equal(await page.evaluate(load, `${own}/borrowed`), "refused");
  assert.equal((await page.goto(own)).status(), 200);
});

test("a link works in a frame of the app's own page", async () => {
  const page = await open({ javaScriptEnabled: true });
  await page.goto(`${world.url}/healthz`);
  const landed = page.waitForResponse(`${own}/`);
  await page.setContent(`<iframe src="${world.links[0]}"></iframe>`);
  assert.equal((await landed).status(), 200);
});
