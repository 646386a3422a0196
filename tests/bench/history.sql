-- A long history for the one app of a new appliance: `:sandboxes` suspended sandboxes, and ten audit
-- entries and one event for each. The entries' MACs are filler.
DO $$ BEGIN
FOR batch IN 0..:sandboxes / 200 - 1 LOOP
    INSERT INTO sandboxes (id, tenant_id, app_id, node_id, template, vcpus, memory_mib, disk_mib, metadata, created_at,
        idle_timeout_s, on_idle, max_lifetime_s, wake_on_access, rolling_snapshots, state, starting, vmm)
    SELECT lpad(n::text, 20, '0'), a.tenant_id, a.id, nodes.id, 'base', 1, 512, 4096, jsonb_build_object('job', n::text),
        now() - n * interval '1 s', 900, 'suspend', 0, true, true, 'suspended', false, '"qemu"'
    FROM generate_series(200 * batch, 200 * batch + 199) n, apps a, nodes WHERE a.name = 'default';
    COMMIT;
END LOOP;

INSERT INTO events (tenant_id, app_id, id, sandbox_id, type, data)
SELECT tenant_id, app_id, 1000 + id::bigint, id, 'sandbox.suspended', '{}' FROM sandboxes;

INSERT INTO audit_entries (tenant_id, version, at, actor, action, object, detail, mac, seq, link)
SELECT t.id, 1, now() - (1 - n / (10.0 * :sandboxes)) * interval '1 day', 'app:' || n % 50,
    CASE n % 10 WHEN 0 THEN 'sandbox.create' ELSE 'command.start' END, lpad((n / 10)::text, 20, '0'), '{}',
    sha256(''), 1000 + n, sha256('')
FROM generate_series(0, 10 * :sandboxes - 1) n, tenants t;
END $$
