-- Where sandboxes may go, and counters that spare a placement from reading every sandbox.

ALTER TABLE nodes
    ADD cordoned     boolean NOT NULL DEFAULT false,
    ADD draining     boolean NOT NULL DEFAULT false CHECK (cordoned OR NOT draining),
    -- Its present run is ending, so nothing more is placed on it.
    ADD stopping     boolean NOT NULL DEFAULT false,
    -- Why the last move off it failed.
    ADD drain_error  text,
    ADD reserved_for text REFERENCES tenants ON DELETE SET NULL,
    -- When its present run of heartbeats began.
    ADD heard_since  timestamptz,
    -- Of the sandboxes that hold memory on it.
    ADD vms          bigint NOT NULL DEFAULT 0,
    ADD used_mib     bigint NOT NULL DEFAULT 0;
ALTER TABLE nodes
    ADD free_mib bigint GENERATED ALWAYS AS ((report->>'memory_mib')::bigint - used_mib) STORED,
    ADD machine  text GENERATED ALWAYS AS
        ((report->'platform'->>'vmm') || ' ' || (report->'platform'->>'cpu')) STORED;
CREATE INDEX ON nodes (coalesce(reserved_for, ''), free_mib) WHERE NOT cordoned;
CREATE INDEX ON nodes (coalesce(reserved_for, ''), machine, free_mib) WHERE NOT cordoned;

ALTER TABLE sandboxes
    -- Why it has left its node, until it runs again. Only the claim's holder writes this.
    ADD displaced   text CHECK (displaced IN ('moved', 'node_lost')),
    -- When a server last took it up in order to get it off its node.
    ADD uprooted_at timestamptz,
    -- The node that a drain last took it from.
    ADD drained_off text;
CREATE INDEX ON sandboxes (drained_off) WHERE displaced = 'moved';
CREATE INDEX ON sandboxes (node_id) WHERE saved_on_node;

-- Where it was taken, and so probably still is.
ALTER TABLE snapshots ADD node_id text;

CREATE TABLE tenant_loads (
    tenant_id  text PRIMARY KEY REFERENCES tenants ON DELETE CASCADE,
    -- Of the sandboxes that hold memory.
    vms        bigint NOT NULL DEFAULT 0,
    vcpus      bigint NOT NULL DEFAULT 0,
    memory_mib bigint NOT NULL DEFAULT 0,
    -- Of all its sandboxes.
    disk_mib   bigint NOT NULL DEFAULT 0
);
CALL isolate_tenants('tenant_loads', 'SELECT');

INSERT INTO tenant_loads
SELECT tenant_id, count(*) FILTER (WHERE holds_memory), coalesce(sum(vcpus) FILTER (WHERE holds_memory), 0),
       coalesce(sum(memory_mib) FILTER (WHERE holds_memory), 0), sum(disk_mib)
FROM sandboxes GROUP BY tenant_id;
UPDATE nodes SET (vms, used_mib) = (
    SELECT count(*), coalesce(sum(memory_mib), 0) FROM sandboxes WHERE node_id = nodes.id AND holds_memory);

CREATE FUNCTION count_load() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    s sandboxes;
    sign integer;
    held integer;
BEGIN
    FOREACH sign IN ARRAY ARRAY[-1, 1] LOOP
        s := CASE sign WHEN 1 THEN NEW ELSE OLD END;
        CONTINUE WHEN s.id IS NULL;
        held := sign * s.holds_memory::integer;
        IF TG_OP = 'INSERT' THEN
            INSERT INTO tenant_loads VALUES (s.tenant_id) ON CONFLICT DO NOTHING;
        END IF;
        UPDATE tenant_loads SET vms = vms + held, vcpus = vcpus + held * s.vcpus,
            memory_mib = memory_mib + held * s.memory_mib, disk_mib = disk_mib + sign * s.disk_mib
        WHERE tenant_id = s.tenant_id;
        UPDATE nodes SET vms = vms + held, used_mib = used_mib + held * s.memory_mib
        WHERE id = s.node_id AND held <> 0;
    END LOOP;
    RETURN NULL;
END $$;

-- They run at the commit, so the counters are the last rows that a transaction locks. One that
-- changes the counters of several nodes must hold `lock_placement`.
CREATE CONSTRAINT TRIGGER count_presence AFTER INSERT OR DELETE ON sandboxes
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION count_load();
CREATE CONSTRAINT TRIGGER count_change AFTER UPDATE ON sandboxes INITIALLY DEFERRED FOR EACH ROW
    WHEN ((OLD.holds_memory, OLD.node_id, OLD.vcpus, OLD.memory_mib, OLD.disk_mib)
       <> (NEW.holds_memory, NEW.node_id, NEW.vcpus, NEW.memory_mib, NEW.disk_mib))
    EXECUTE FUNCTION count_load();

-- Other placements wait until the transaction ends. A server that hangs in it loses its session.
DROP FUNCTION lock_reserved_memory;
CREATE FUNCTION lock_placement() RETURNS void LANGUAGE sql VOLATILE AS $$
SELECT set_config('idle_in_transaction_session_timeout', '30s', true);
SELECT pg_advisory_xact_lock('nodes'::regclass::integer, 0);
$$;
