-- Counts and indexes with which no page, list or chore reads every sandbox or audit entry.

CREATE TABLE sandbox_counts (
    tenant_id text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    app_id    text NOT NULL,
    node_id   text NOT NULL,
    template  text NOT NULL,
    state     text NOT NULL,
    software  jsonb NOT NULL,
    count     bigint NOT NULL,
    PRIMARY KEY (tenant_id, app_id, node_id, template, state, software)
);
CALL isolate_tenants('sandbox_counts', 'SELECT');
INSERT INTO sandbox_counts
SELECT tenant_id, app_id, node_id, template, state, software, count(*) FROM sandboxes GROUP BY 1, 2, 3, 4, 5, 6;

CREATE FUNCTION count_kind() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    remaining bigint;
    counted tid;
BEGIN
    -- As in `count_load`, the tenant's row comes first, so that two commits cannot deadlock.
    PERFORM FROM tenant_loads WHERE tenant_id = coalesce(NEW.tenant_id, OLD.tenant_id) FOR NO KEY UPDATE;
    IF TG_OP <> 'INSERT' THEN
        UPDATE sandbox_counts SET count = count - 1
        WHERE (tenant_id, app_id, node_id, template, state, software)
            = (OLD.tenant_id, OLD.app_id, OLD.node_id, OLD.template, OLD.state, OLD.software)
        RETURNING count, ctid INTO remaining, counted;
        DELETE FROM sandbox_counts WHERE ctid = counted AND remaining = 0;
    END IF;
    IF TG_OP <> 'DELETE' THEN
        INSERT INTO sandbox_counts AS c
        VALUES (NEW.tenant_id, NEW.app_id, NEW.node_id, NEW.template, NEW.state, NEW.software, 1)
        ON CONFLICT ON CONSTRAINT sandbox_counts_pkey DO UPDATE SET count = c.count + 1;
    END IF;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER kind_presence AFTER INSERT OR DELETE ON sandboxes
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION count_kind();
CREATE CONSTRAINT TRIGGER kind_change AFTER UPDATE ON sandboxes INITIALLY DEFERRED FOR EACH ROW
    WHEN ((OLD.node_id, OLD.template, OLD.state, OLD.software) <> (NEW.node_id, NEW.template, NEW.state, NEW.software))
    EXECUTE FUNCTION count_kind();

CREATE FUNCTION outdated(c sandbox_counts) RETURNS text[] LANGUAGE sql STABLE
RETURN outdated(jsonb_populate_record(NULL::sandboxes, to_jsonb(c)));

CREATE OR REPLACE VIEW current_usage AS
SELECT t.id AS tenant_id, coalesce(vms, 0) AS sandboxes, coalesce(vcpus, 0) AS vcpus, coalesce(memory_mib, 0) AS memory_mib,
       coalesce(disk_mib, 0) + (SELECT coalesce(sum(size_mib), 0) FROM volumes WHERE tenant_id = t.id) AS disk_mib,
       coalesce((SELECT (used_bytes + 1048575) / 1048576 FROM store_usage WHERE tenant_id = t.id), 0) AS snapshot_mib
FROM tenants t LEFT JOIN tenant_loads ON tenant_id = t.id;

-- Of the half hour's audit entries that have been sealed.
ALTER TABLE usage_peaks ADD created bigint NOT NULL DEFAULT 0, ADD commands bigint NOT NULL DEFAULT 0;
INSERT INTO usage_peaks
SELECT tenant_id, date_bin('30 min', at, 'epoch'), 0, 0, 0, 0, 0,
       count(*) FILTER (WHERE action = 'sandbox.create'), count(*) FILTER (WHERE action = 'command.start')
FROM audit_entries
WHERE seq IS NOT NULL AND at > now() - interval '31 days' AND tenant_id IN (SELECT id FROM tenants) GROUP BY 1, 2
ON CONFLICT (tenant_id, at) DO UPDATE SET created = excluded.created, commands = excluded.commands;

CREATE INDEX ON sandboxes (app_id, state, created_at, id);
CREATE INDEX ON sandboxes (tenant_id, state, created_at, id);
CREATE INDEX ON sandboxes (parent_sandbox) WHERE parent_sandbox IS NOT NULL;
CREATE INDEX ON sandboxes (parent_snapshot) WHERE parent_snapshot IS NOT NULL;
-- Those that a heartbeat is compared with, and those that can become overdue.
CREATE INDEX ON sandboxes (node_id) WHERE unsettled OR claimed_by IS NOT NULL;
CREATE INDEX ON sandboxes (node_id) WHERE max_lifetime_s > 0 OR ends_at IS NOT NULL OR keep_aside_s IS NOT NULL;
