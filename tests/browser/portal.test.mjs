// One appliance, from its first run to an incident. Each test goes on from where the last ended.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { after, test } from "node:test";

import { agent, browser, fill, open, press, reloadUntil, shows, text, until, world } from "./browser.mjs";
import { HOSTILE, inspect, tour } from "./inspect.mjs";

const { gitea, idp, vault } = world;
const [operator, admin] = [await open(), await open()];
let api, sandbox;

after(() => browser.close());

/** Skips the tests after one whose state they need has failed. */
let isBroken = false;
function step(name, body) {
  test(name, async (t) => {
    if (isBroken) return t.skip();
    isBroken = true;
    await body();
    isBroken = false;
  });
}

async function atProvider(page, login) {
  await page.locator("[name=login]").fill(login);
  await page.locator("button").first().click();
  await page.waitForURL(`${world.url}/**`);
}

async function atGitea(page) {
  await page.locator("[name=user_name]").fill(gitea.user);
  await page.locator("[name=password]").fill(gitea.password);
  await page.keyboard.press("Enter");
}

async function signIn(page, login) {
  await page.context().clearCookies();
  await page.goto("/");
  await fill(page, { tenant: "Research" });
  await press(page, "Continue");
  await atProvider(page, login);
}

const secretOn = async (page) => (await page.locator(".copy").innerText()).trim();
const run = async (command) => (await api("POST", `sandboxes/${sandbox}/commands`, { command })).stdout;
const refusal = (code) => ({ message: new RegExp(`^${code}:`) });

step("the operator's checklist leads from SSO, with Gitea, to a tenant's admin", async () => {
  await operator.goto(world.loginLink);
  await inspect(operator, "link");
  await press(operator, "Sign in");
  await shows(operator, "0 of 4 done");
  await inspect(operator, "first-run");
  await press(operator, "Set up SSO");
  await fill(operator, { ...gitea.form, groups_operator: "it" });
  await press(operator, "Test sign-in");
  await atGitea(operator);
  await press(operator, "Authorize Application");
  await shows(operator, "Operator because of the group it");
  await press(operator, "Save settings", "Sign out");
  await operator.context().clearCookies();
  await press(operator, "Sign in as an operator");
  await atGitea(operator);
  await operator.waitForURL("/");
  await shows(operator, gitea.user, "1 of 4 done");

  await press(operator, "Create a tenant");
  await fill(operator, { name: "Research" });
  await press(operator, "Create tenant", "Hand over");
  await operator.locator("main button").click();
  await inspect(operator, "hand-over");
  await admin.goto(await secretOn(operator));
  await press(admin, "Sign in");
  await shows(admin, "0 of 3 done");
});

test("a new tenant's pages are sound while they are empty", () => tour(admin, "empty"));

step("an admin revokes and restores a key that the appliance holds", async () => {
  await press(admin, "Encryption", "Revoke");
  await fill(admin, { confirm: "Research" });
  await press(admin, "Revoke key", "Overview", "See why");
  await shows(admin, "Everything has stopped", "An admin revoked it");
  await press(admin, "Restore key");
  await shows(admin, "The key is restored", "Active");
  await press(admin, "Overview");
});

step("an admin signs in at the provider, sets a Vault key and makes an API key", async () => {
  await press(admin, "Set up SSO");
  await fill(admin, { ...idp, groups_admin: "admins", groups_auditor: "audit" });
  await press(admin, "Test sign-in");
  await atProvider(admin, "research-admin+admins");
  await shows(admin, "Admin because of the group admins", "research-admin@example.com");
  await inspect(admin, "sso-test");
  await press(admin, "Save settings");
  await signIn(admin, "research-admin+admins");
  await shows(admin, "1 of 3 done");

  await press(admin, "Set up a key", "Use Vault");
  const mistake = async (values, field, message) => {
    await fill(admin, { credential: "not-a-token", ...values });
    await press(admin, "Test and save");
    assert.match(await admin.innerText(`#${field}-help .error`), message);
  };
  await mistake({ address: "vault.example.com", key: vault.key }, "address", /must be like https:/);
  await mistake({ address: vault.address, ca: idp.ca }, "ca", /certificate/);
  const asWindowsSavesIt = Buffer.from(`\ufeff${vault.ca.replaceAll("\n", "\r\n")}`, "utf16le");
  await admin.setInputFiles("[name=ca_file]", { name: "ca.cer", mimeType: "text/plain", buffer: asWindowsSavesIt });
  await mistake({}, "credential", /permission denied.*nothing was changed/);
  await inspect(admin, "refused-key");
  assert.ok(!(await admin.content()).includes("not-a-token"));
  // All but the token has come back, the file included.
  await fill(admin, { credential: vault.token });
  await press(admin, "Test and save");
  await shows(admin, `transit/${vault.key}`, "Active");
  await reloadUntil(admin, "/encryption", (shown) => shown.includes("Rewrap"));

  await press(admin, "Overview", "Create an app");
  await fill(admin, { name: "analyst" });
  await press(admin, "Create app", "New API key", "Create key");
  api = agent(await secretOn(admin));
  await inspect(admin, "new-key");
  await press(admin, "Done", "Overview");
  assert.ok(!(await text(admin)).includes("Get started"));
});

step("an agent runs a command, and the portal shows it", async () => {
  sandbox = (await api("POST", "sandboxes", { memory_mib: 256, metadata: { task: "quarterly-report" } })).id;
  assert.equal(await run("echo 42 | tee /dev/shm/answer"), "42\n");
  await press(admin, "Sandboxes");
  await fill(admin, { q: "QUARTERLY" });
  await press(admin, "Search", sandbox);
  await shows(admin, "Running", "echo 42 | tee /dev/shm/answer");
});

step("after the token is revoked, the admin sees why, enters a new one and resumes", async () => {
  const headers = { "x-vault-token": vault.token };
  assert.ok((await fetch(`${vault.address}/v1/auth/token/revoke-self`, { method: "POST", headers })).ok);
  await reloadUntil(admin, `/sandboxes/${sandbox}`, (shown) => shown.includes("Resume") && !shown.includes("Pause"));
  await assert.rejects(run("true"), refusal("key_revoked"));
  assert.ok(!(await text(admin)).includes("echo 42"));
  await inspect(admin, "revoked-sandbox");

  await signIn(admin, "research-admin+admins");
  await press(admin, "See why");
  await shows(admin, "Everything has stopped, because the key is revoked", "permission denied");
  await inspect(admin, "revoked-key");
  await press(admin, "Enter a new credential");
  await fill(admin, { credential: vault.nextToken });
  await press(admin, "Test and save");
  await shows(admin, "The credential works", "Active");

  await press(admin, "Sandboxes", sandbox, "Resume");
  await shows(admin, "Running", "echo 42");
  assert.equal(await run("cat /dev/shm/answer"), "42\n");
});

step("the timeline has snapshots and forks, and rolls back", async () => {
  await press(admin, "Snapshot");
  await fill(admin, { name: "before the clean-up" });
  await press(admin, "Take snapshot");
  await run("rm /dev/shm/answer");
  const [fork] = (await api("POST", `sandboxes/${sandbox}/fork`)).items;
  await admin.reload();
  await press(admin, fork.id);
  await shows(admin, `Forked from ${sandbox}`);
  await press(admin, sandbox);
  await press(admin.locator("li", { hasText: "before the clean-up" }), "Roll back");
  await shows(admin, "Roll back to “before the clean-up”?", "later work is gone");
  await press(admin, "Roll back");
  assert.equal(await run("cat /dev/shm/answer"), "42\n");

  await admin.goto(`/sandboxes/${fork.id}`);
  await press(admin, "Quarantine");
  await fill(admin, { reason: HOSTILE });
  await press(admin, "Quarantine");
  await shows(admin, "Quarantined", HOSTILE);
  await assert.rejects(api("DELETE", `sandboxes/${fork.id}`), refusal("quarantined"));
  await inspect(admin, "quarantine");
  await press(admin, "Lift quarantine", "Lift quarantine", "Delete", "Delete sandbox");
  await assert.rejects(api("GET", `sandboxes/${fork.id}`), refusal("not_found"));
});

test("names, metadata and command lines stay text", async () => {
  await api("PATCH", `sandboxes/${sandbox}`, { metadata: { note: HOSTILE } });
  await api("POST", "volumes", { name: "datasets", size_mib: 64 });
  await run(`true # ${HOSTILE}`);
  await admin.goto(`/sandboxes?q=${encodeURIComponent(HOSTILE)}`);
  assert.equal(await admin.inputValue("[name=q]"), HOSTILE);
  await press(admin, sandbox);
  await shows(admin, `note=${HOSTILE}`, `true # ${HOSTILE}`);

  for (const [page, address, button] of [
    [admin, "/apps/new", "Create app"],
    [admin, "/admin-keys/new", "Create key"],
    [operator, "/operator/tenants/new", "Create tenant"],
  ]) {
    await page.goto(address);
    await fill(page, { name: HOSTILE });
    await press(page, button, ...(button === "Create key" ? ["Done"] : []));
    await shows(page, HOSTILE);
    assert.equal(await page.locator("#injected").count(), 0);
  }
});

test("an admin builds a template, reads its log and tags it", async () => {
  const outcome = (page) => reloadUntil(page, page.url(), (shown) => !shown.includes("Stop build"));
  await admin.goto("/templates");
  await press(admin, "Build from an image");
  await fill(admin, { name: "tools", run: `cd /\ncat <<'END'\n${HOSTILE}\nEND` });
  await press(admin, "Build", "Stop reloading");
  await inspect(admin, "building");
  await outcome(admin);
  await shows(admin, "Ready", `1  ${HOSTILE}`);
  await inspect(admin, "built");
  await press(admin, "tools", "Set a tag");
  await fill(admin, { tag: "stable" });
  await press(admin, "Set tag");
  await shows(admin, "The tag is set", "stable");

  await admin.goto("/templates/upload");
  await fill(admin, { name: "tools" });
  await press(admin, "Build");
  assert.match(await admin.innerText("#archive-help .error"), /Choose a file/);
  await admin.setInputFiles("[name=archive]", { name: "a.tar", mimeType: "text/plain", buffer: Buffer.alloc(9 << 20, "x") });
  await press(admin, "Build");
  await outcome(admin);
  await shows(admin, "It failed at step base", "not a tar file");
  await inspect(admin, "build-failed");

  await operator.goto("/operator/templates");
  await press(operator, "Build from an image");
  await fill(operator, { name: "shared", image: "registry.test/shared" });
  await press(operator, "Build");
  await outcome(operator);
  await shows(operator, "allow registry.test:443");
  await press(operator, "shared", "Delete");
  await fill(operator, { confirm: "shared" });
  await press(operator, "Delete template");
  await shows(operator, "The template is deleted", "No templates built yet");
});

test("an admin allows what a sandbox was denied, and is told which rule decides", async () => {
  const explain = async (url, ...wanted) => {
    await fill(admin, { url });
    await press(admin, "Explain");
    await shows(admin, ...wanted);
  };
  const resolves = async () => (await run("getent hosts reports.example.test")) !== "";
  assert.ok(!(await resolves()));
  await reloadUntil(admin, "/network", (shown) => shown.includes("reports.example.test"));
  await explain("https://reports.example.test/q3", "Denied", "No network rule allows it");
  await press(admin.locator("tr", { hasText: "reports.example.test" }), "Allow this");
  await press(admin, "Allow");
  await shows(admin, "You added 1 rule", "Allowed now");
  await until("the name resolves", resolves);

  await press(admin, "Allow hosts");
  await fill(admin, { hosts: "*.Example.test.,\n\ndb.corp.test:99999" });
  await press(admin, "Allow");
  assert.match(await admin.innerText("#hosts-help .error"), /^Line 3.*db\.corp\.test:99999/);
  await inspect(admin, "refused-rules");
  await fill(admin, { hosts: (await admin.inputValue("#hosts")).replace("99999", "5432") });
  await admin.check("#private");
  await press(admin, "Allow", "Deny hosts");
  await fill(admin, { hosts: "https://paste.example.test/new, *:22" });
  await press(admin, "Deny");
  await run("getent hosts paste.example.test elsewhere.test");
  await explain("paste.example.test", "Denied", "The rule deny paste.example.test forbids it");
  await explain("two hosts", "Explain");
  assert.equal(await admin.inputValue("[aria-invalid]"), "two hosts");
  await press(admin.locator("tr", { hasText: "*:22" }), "Remove");
  await press(admin, "Remove rule");
  assert.ok(!(await text(admin)).includes("*:22"));
  await explain("https://wiki.example.test/", "Allowed", "The rule allow *.example.test allows it");
  await inspect(admin, "explained");
});

test("an admin adds connectors from the catalogue, a file, an OpenAPI document and an MCP server", async () => {
  const add = async (card, values) => {
    await press(admin, "Connectors");
    await admin.locator(".catalogue strong", { hasText: card }).click();
    await fill(admin, values);
  };
  const turn = (name, position) => press(admin.getByRole("group", { name, exact: true }), position);

  await add("GitHub", { base_url: "https://github.example.test" });
  await press(admin, "Add connector", "Set credential");
  await admin.check("[name=auth][value=token]");
  await fill(admin, { secret: "a-token-for-github" });
  await press(admin, "Save credential", "Choose apps");
  await admin.getByLabel("analyst").check();
  await press(admin, "Save apps", "Turn on");
  await shows(admin, "Incomplete", "it needs a tool that is not off", "Can do anything");
  await turn("git_read", "On");
  await turn("git_write", "Ask");
  assert.deepEqual(await admin.locator("[aria-pressed=true]:not([value=off])").allInnerTexts(), ["On", "Ask"]);
  assert.ok(!(await admin.content()).includes("a-token-for-github"));
  const [offered] = (await api("GET", "connectors")).items;
  assert.deepEqual(offered.tools.map((tool) => `${tool.name} ${tool.switch}`), ["git_read on", "git_write ask"]);
  await admin.goto(`/network?method=POST&url=https://github.example.test/a/b/git-receive-pack`);
  await shows(admin, "Allowed after approval", "tool git_write");

  const file = `version = 1\nname = "wiki"\ntitle = ${JSON.stringify(HOSTILE)}\nauth = [{ name = "key", kind = "bearer" }]
tools = [{ name = "pages", routes = ["FETCH pages"] }]`;
  await add("Connector file", { definition: file, base_url: "https://wiki.example.test" });
  await press(admin, "Add connector");
  assert.match(await admin.innerText("#definition-help .error"), /^Line 5, column \d+: /);
  await inspect(admin, "refused-connector");
  await fill(admin, { definition: (await admin.inputValue("#definition")).replace("FETCH ", "GET /") });
  await press(admin, "Add connector");
  await shows(admin, HOSTILE, "pages");
  await inspect(admin, "new-connector");
  await press(admin, "Delete");
  await fill(admin, { confirm: "wiki" });
  await press(admin, "Delete connector");

  await add("OpenAPI document", { name: "orders" });
  const paths = { "/orders": { get: { operationId: "listOrders" } } };
  // Larger than any other form may be.
  const info = { title: "Orders", description: "x".repeat(5 << 20) };
  const document = JSON.stringify({ openapi: "3.0.3", info, servers: [{ url: "https://orders.example.test" }], paths });
  await admin.setInputFiles("[name=openapi_file]", { name: "o.json", mimeType: "text/plain", buffer: Buffer.from(document) });
  await press(admin, "Add connector");
  await shows(admin, "listOrders", "https://orders.example.test");

  await add("MCP server", { name: "notes", mcp_url: "notes" });
  await press(admin, "Add connector");
  assert.equal(await admin.inputValue("[aria-invalid]"), "notes");
  await fill(admin, { mcp_url: "https://notes.example.test/mcp" });
  await press(admin, "Add connector");
  await inspect(admin, "mcp-connector");
  await press(admin, "Discover tools");
  await inspect(admin, "discover");
});

test("a refused form comes back filled in, and a keyboard is enough to mend it", async () => {
  const { keyboard } = admin;
  const focused = () => admin.locator(":focus");
  const enter = () => Promise.all([admin.waitForEvent("load"), keyboard.press("Enter")]);
  const tabTo = async (selector) => {
    for (let presses = 0; !(await focused().and(admin.locator(selector)).count()); presses++) {
      assert.ok(presses < 40, `Tab never reaches ${selector}`);
      await keyboard.press("Tab");
    }
    assert.equal(await focused().evaluate((element) => getComputedStyle(element).outlineStyle), "solid");
  };

  await admin.goto("/");
  await tabTo("a[href='/settings']");
  await enter();
  await tabTo(".skip");
  await keyboard.press("Enter");
  await keyboard.press("Tab");
  assert.equal(await focused().innerText(), "Edit settings");
  await enter();
  await tabTo("#snapshot_interval_s");
  await keyboard.type("45");
  await tabTo("#snapshot_retention_s");
  await keyboard.type("a week");
  await enter();

  assert.equal(await admin.inputValue("#snapshot_interval_s"), "45");
  assert.equal(await admin.inputValue(":focus[aria-invalid]"), "a week");
  assert.match(await admin.innerText("#snapshot_retention_s-help"), /must be a number/);
  await inspect(admin, "refused-form");
  await keyboard.press("Control+A");
  await keyboard.type("1.5");
  await enter();
  await shows(admin, "The settings are saved", "45 seconds", "36 hours");
});

test("another site can neither send a form nor frame a page", async () => {
  const page = await open({ storageState: await admin.context().storageState() });
  const body = `<iframe src="${world.url}/sign-in"></iframe>
    <form method="post" action="${world.url}/apps/new"><button name="name" value="foreign">Send</button></form>`;
  await page.goto(`${idp.issuer}/interaction/any`);
  const refused = page.waitForEvent("requestfailed", (request) => request.url().startsWith(world.url));
  const [framed] = await Promise.all([refused, page.setContent(body)]);
  assert.equal(framed.failure().errorText, "net::ERR_BLOCKED_BY_RESPONSE");
  await press(page, "Send");
  await shows(page, "This form was sent from another site");
  await page.close();
});

test("the audit log is filtered, exported and verified", async () => {
  await admin.goto("/audit");
  await fill(admin, { action: "quarantine." });
  await press(admin, "Filter");
  assert.deepEqual(await admin.locator("summary").allInnerTexts(), [
    "Lifted a quarantine quarantine.lift",
    "Imposed a quarantine quarantine.impose",
  ]);
  const [download] = await Promise.all([admin.waitForEvent("download"), press(admin, "CSV")]);
  assert.equal((await readFile(await download.path(), "utf8")).trim().split("\n").length, 3);
  await press(admin, "Verify chain");
  await shows(admin, "The chain is intact");
});

test("the operator changes quotas, trusts an authority and deletes a tenant", async () => {
  await press(operator, "Tenants", "Research", "Edit quotas");
  await fill(operator, { sandboxes: "12", memory_mib: "1.5" });
  await press(operator, "Save quotas");
  await shows(operator, "of 12", "of 1.5 GiB");

  await press(operator, "Certificates", "Add an authority");
  await fill(operator, { pem: idp.ca });
  await press(operator, "Trust authority", "New signing request");
  await fill(operator, { names: "bulkhead.example.com" });
  await press(operator, "Create request");
  await shows(operator, "A signing request is waiting", "Valid");

  await press(operator, "Tenants", HOSTILE, "Delete", "Delete tenant");
  await shows(operator, "This is not the name");
  await fill(operator, { confirm: HOSTILE });
  await press(operator, "Delete tenant");
  await shows(operator, "The tenant is deleted");
});

test("the operator bounds what tenants may allow, and sets a resolver, a proxy and a mirror", async () => {
  await press(operator, "Network");
  await inspect(operator, "empty-site");
  await press(operator, "Edit bounds");
  await fill(operator, { deny: "*.corp.test, 10.0.0.0/33" });
  await press(operator, "Save bounds");
  assert.match(await operator.innerText("#deny-help .error"), /10\.0\.0\.0\/33/);
  await fill(operator, { deny: "*.corp.test, 10.0.0.0/24" });
  await press(operator, "Save bounds", "Edit resolvers");
  await fill(operator, { resolvers: "127.0.0.53, 127.0.0.54:5353" });
  await press(operator, "Save resolvers", "Edit mirrors");
  await fill(operator, { pip: "https://mirror.example.test/simple/" });
  await press(operator, "Save mirrors", "Set up a proxy");
  await fill(operator, { url: "127.0.0.8:3128", user: "bulkhead", password: "the-proxys-password", except: "*.test" });
  await press(operator, "Save proxy", "Edit proxy");
  assert.ok(!(await operator.content()).includes("the-proxys-password"));
  await press(operator, "Save proxy");
  await shows(operator, "The proxy is saved", "http://127.0.0.8:3128", "127.0.0.54:5353", "mirror.example.test/simple/");

  await admin.goto("/network?url=https://pypi.org/simple/flask/");
  await shows(admin, "Without effect: it is outside the bounds", "https://mirror.example.test/simple/flask/");
});

test("every page of the admin is sound", async () => {
  const filled = ["/", "/sandboxes", "/volumes", "/apps", "/encryption", "/admin-keys", "/audit", "/members", "/sso"];
  filled.push("/network", "/connectors", "/templates");
  assert.ok((await tour(admin, "admin", filled)).includes("/sandboxes/id/snapshots/id/rollback"));
});

test("every page of the operator is sound", async () => {
  assert.ok((await tour(operator, "operator", ["/", "/audit", "/templates", "/templates/new"])).includes("/operator/nodes/id/revoke"));
  await operator.goto("/operator/nodes/new");
  await press(operator, "Create a token");
  await shows(operator, "bhn1_");
  await inspect(operator, "node-token");
});

test("the manual's links and images work", async () => {
  await operator.goto("/");
  await press(operator, "Manual", "The portal");
  assert.equal(await operator.locator("article img").evaluate((image) => image.naturalWidth > 0), true);
  await press(operator, "Backup and restore", "holds the appliance key");
  assert.equal(await operator.locator(":target").innerText(), "The appliance key");
});

test("an auditor is offered no link that would be refused", async () => {
  const auditor = await open();
  await auditor.goto("/");
  await inspect(auditor, "sign-in");
  await signIn(auditor, "auditor+audit");
  assert.ok((await tour(auditor, "auditor")).includes("/sandboxes/id/timeline"));
  await auditor.goto("/apps/new");
  await shows(auditor, "Not allowed", "Only an admin of the tenant may do this");
  await inspect(auditor, "not-allowed");
});
