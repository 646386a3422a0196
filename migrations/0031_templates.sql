-- Templates that are built on the appliance.

CREATE TABLE templates (
    id         text PRIMARY KEY,
    -- For a system-wide one, the tenant in which it is built and stored, and which cannot change it.
    tenant_id  text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    system     boolean NOT NULL,
    name       text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    uses       bigint NOT NULL DEFAULT 0,
    used_at    timestamptz,
    UNIQUE (tenant_id, id),
    UNIQUE (tenant_id, system, name)
);
CREATE UNIQUE INDEX ON templates (name) WHERE system;
CALL isolate_tenants('templates');

CREATE TABLE builds (
    id             text PRIMARY KEY,
    tenant_id      text NOT NULL,
    template_id    text NOT NULL,
    status         text NOT NULL CHECK (status IN ('waiting', 'building', 'ready', 'failed')),
    -- The tags that it takes if it succeeds.
    tags           text[] NOT NULL,
    source         text,
    -- What was asked for, until its sandbox has a size.
    vcpus          integer,
    memory_mib     integer,
    disk_mib       integer,
    spare_mib      integer NOT NULL,
    -- The presence id of the server that runs it. Its steps are in that server's memory alone.
    worker         bigint,
    -- No foreign key: the snapshot goes once no tag names the build.
    snapshot_id    text,
    failed_step    text,
    -- Why it failed: in clear only if the words are the appliance's own.
    failure        text,
    sealed_failure bytea,
    created_at     timestamptz NOT NULL DEFAULT clock_timestamp(),
    finished_at    timestamptz,
    UNIQUE (tenant_id, id),
    FOREIGN KEY (tenant_id, template_id) REFERENCES templates (tenant_id, id) ON DELETE CASCADE
);
CREATE INDEX ON builds (template_id, created_at, id);
CREATE INDEX ON builds (snapshot_id);
CREATE INDEX ON builds (tenant_id) WHERE status IN ('waiting', 'building');
CALL isolate_tenants('builds');

CREATE TABLE template_tags (
    tenant_id   text NOT NULL,
    template_id text NOT NULL,
    tag         text NOT NULL,
    build_id    text NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (tenant_id, template_id, tag),
    FOREIGN KEY (tenant_id, template_id) REFERENCES templates (tenant_id, id) ON DELETE CASCADE,
    FOREIGN KEY (tenant_id, build_id) REFERENCES builds (tenant_id, id) ON DELETE CASCADE
);
CREATE INDEX ON template_tags (build_id);
CALL isolate_tenants('template_tags');

-- A batch of a build's log: the lines from `first` up to `next`.
CREATE TABLE build_logs (
    tenant_id text NOT NULL,
    build_id  text NOT NULL,
    first     integer NOT NULL,
    next      integer NOT NULL,
    sealed    bytea NOT NULL,
    PRIMARY KEY (tenant_id, build_id, first),
    FOREIGN KEY (tenant_id, build_id) REFERENCES builds (tenant_id, id) ON DELETE CASCADE
);
CALL isolate_tenants('build_logs');

-- Files for builds. Their bytes are in the snapshot store.
CREATE TABLE uploads (
    id         text PRIMARY KEY,
    tenant_id  text NOT NULL REFERENCES tenants ON DELETE CASCADE,
    system     boolean NOT NULL,
    -- What a client that uploads the same files again would call them.
    label      text,
    status     text NOT NULL CHECK (status IN ('waiting', 'receiving', 'whole')),
    bytes      bigint NOT NULL DEFAULT 0,
    expires_at timestamptz NOT NULL
);
CREATE INDEX ON uploads (tenant_id, label);
CALL isolate_tenants('uploads');

-- As before, but a tenant's own template comes before a node's of the same name.
CREATE OR REPLACE FUNCTION outdated(s sandboxes) RETURNS text[] LANGUAGE sql STABLE AS $$
SELECT ARRAY(
    SELECT part FROM nodes, LATERAL (VALUES
        ('kernel', report->'versions'->>'kernel'),
        ('template', coalesce(
            (SELECT build_id FROM templates t JOIN template_tags g ON (g.tenant_id, g.template_id) = (t.tenant_id, t.id)
             WHERE t.tenant_id = s.tenant_id AND NOT system AND name = split_part(s.template, ':', 1)
                 AND tag = split_part(s.template || ':default', ':', 2)),
            report->'versions'->'templates'->>s.template)),
        ('vmm', report->'versions'->>'vmm')) AS offered (part, version)
    WHERE nodes.id = s.node_id AND s.state <> 'creating' AND s.software->>part <> version
    ORDER BY part)
$$;
