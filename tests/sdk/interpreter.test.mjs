// The code interpreter, through E2B's JavaScript SDK. The template has booted before.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Sandbox } from "@e2b/code-interpreter";

test("cells, tables, charts, errors and contexts", async (t) => {
  const sandbox = await Sandbox.create({ envs: { REGION: "eu" }, timeoutMs: 3_600_000, requestTimeoutMs: 600_000 });
  t.after(() => sandbox.kill());
  const run = (code, options) => sandbox.runCode(code, { timeoutMs: 600_000, ...options });

  const first = await run("import os, pandas; n = 41; print(os.environ['REGION'], os.environ['A'])", { envs: { A: "é" } });
  assert.equal(first.logs.stdout.join(""), "eu é\n");
  assert.equal((await run("n + 1")).text, "42");
  assert.equal((await run("nope")).error.name, "NameError");

  const [table] = (await run("frame = pandas.DataFrame({'a': [1, 4]}); frame")).results;
  assert.deepEqual(table.data, { a: [1, 4] });
  const picture = (await run("frame.plot(title='A')")).results.find((result) => result.png);
  assert.equal(Buffer.from(picture.png, "base64").toString("latin1", 1, 4), "PNG");
  assert.deepEqual([picture.chart.type, picture.chart.title], ["line", "A"]);
  assert.deepEqual(picture.chart.elements, [{ label: "a", points: [[0, 1], [1, 4]] }]);

  const context = await sandbox.createCodeContext({ language: "bash", cwd: "/tmp" });
  assert.deepEqual((await run("n=1; echo $PWD $n", { context })).logs.stdout, ["/tmp 1\n"]);
  await sandbox.restartCodeContext(context);
  assert.deepEqual((await run("echo $PWD $n", { context })).logs.stdout, ["/tmp\n"]);
  await sandbox.removeCodeContext(context);
  assert.deepEqual((await sandbox.listCodeContexts()).map(({ language }) => language), ["python"]);
});
