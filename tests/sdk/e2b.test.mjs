import assert from "node:assert/strict";
import { after, test } from "node:test";
import { CommandExitError, FileNotFoundError, FilesystemEventType, Sandbox, TimeoutError, Volume } from "e2b";

const HOUR = 3_600_000;
const metadata = { "a&b=c": "1 + 1 = 100%" };
const sandbox = await Sandbox.create({ timeoutMs: HOUR, envs: { B: "2" }, metadata });
after(() => sandbox.kill());

test("commands stream, take input, fail and time out", async () => {
  const pieces = [];
  const onStdout = (piece) => pieces.push(piece);
  await sandbox.commands.run(String.raw`echo $B$C; printf '\xe2\x82'; sleep 0.3; printf '\xac'`, { envs: { C: "3" }, onStdout });
  assert.equal(pieces.join(""), "23\n€");

  const cat = await sandbox.commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
  assert.ok((await sandbox.commands.list()).some(({ pid }) => pid === cat.pid));
  await sandbox.commands.sendStdin(cat.pid, "text");
  await sandbox.commands.closeStdin(cat.pid);
  assert.equal((await cat.wait()).stdout, "text");

  await assert.rejects(sandbox.commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);
  await assert.rejects(sandbox.commands.run("sleep 300", { timeoutMs: 1000 }), TimeoutError);
});

test("a terminal echoes", async () => {
  const shown = [];
  const terminal = await sandbox.pty.create({ cols: 80, rows: 24, timeoutMs: 0, onData: (data) => shown.push(data) });
  await sandbox.pty.resize(terminal.pid, { cols: 123, rows: 30 });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(Buffer.concat(shown).toString(), /30 123/);
});

test("files are written, watched, listed and signed for", async () => {
  await sandbox.files.makeDir("dir");
  let noticed;
  const written = new Promise((resolve) => (noticed = resolve));
  const onEvent = (event) => event.type === FilesystemEventType.WRITE && noticed(event.name);
  const watch = await sandbox.files.watchDir("dir", onEvent, { timeoutMs: 0 });
  await sandbox.files.write([
    { path: "dir/é 1", data: "one" },
    { path: "dir/2", data: new Uint8Array([0, 255]).buffer },
  ]);
  assert.ok(["é 1", "2"].includes(await written));
  await watch.stop();

  const listed = await sandbox.files.list("dir");
  assert.deepEqual(listed.map(({ name, size }) => [name, size]), [["2", 2], ["é 1", 3]]);
  assert.deepEqual([...(await sandbox.files.read("dir/2", { format: "bytes" }))], [0, 255]);
  assert.equal(await (await fetch(await sandbox.downloadUrl("dir/é 1"))).text(), "one");
  await assert.rejects(sandbox.files.read("dir/3"), FileNotFoundError);
});

test("it is paused, found, resumed and forked", async () => {
  await sandbox.files.write("/dev/shm/kept", "in memory");
  assert.equal(await sandbox.pause(), true);
  assert.equal(await sandbox.isRunning(), false);
  await assert.rejects(sandbox.commands.run("true"), { name: "SandboxNotFoundError" });
  const [found] = await Sandbox.list({ query: { metadata, state: ["paused"] } }).nextItems();
  const resumed = await Sandbox.connect(found.sandboxId, { timeoutMs: HOUR });
  const [fork] = await resumed.fork();
  assert.equal(await fork.files.read("/dev/shm/kept"), "in memory");
  assert.ok((await fork.getMetrics())[0].memTotal > 0);
  assert.equal(await fork.kill(), true);
});

test("a volume keeps a file", async () => {
  const volume = await Volume.create("notes");
  await volume.writeFile("/a.txt", "text");
  assert.equal(await volume.readFile("/a.txt"), "text");
  assert.equal(await Volume.destroy(volume.volumeId), true);
});
