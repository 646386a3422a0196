-- Sandboxes that run for a term, the tokens that open one sandbox, and snapshots without memory.

ALTER TABLE sandboxes
    ADD ports       jsonb NOT NULL DEFAULT '{}',
    -- Null for a sandbox without a term.
    ADD term_s      integer,
    ADD at_end      text NOT NULL DEFAULT 'delete' CHECK (at_end IN ('delete', 'set_aside', 'set_aside_disk')),
    -- Null while it is set aside.
    ADD ends_at     timestamptz,
    ADD aside_since timestamptz,
    ADD keep_aside_s bigint;

ALTER TABLE snapshots ADD has_memory boolean NOT NULL DEFAULT true;

CREATE OR REPLACE FUNCTION overdue(s sandboxes, at timestamptz) RETURNS text LANGUAGE sql STABLE AS $$
SELECT CASE
    WHEN s.quarantined THEN CASE WHEN s.state IN ('running', 'paused') THEN 'quarantine' END
    WHEN s.ends_at <= at THEN 'term'
    WHEN s.aside_since + make_interval(secs => s.keep_aside_s) <= at THEN 'retention'
    ELSE timed_out(s, at)
END $$;

-- When the term of a sandbox that starts to run now ends. One that a call wakes gets time to serve it.
CREATE FUNCTION next_end(term_s integer, is_first boolean) RETURNS timestamptz LANGUAGE sql VOLATILE STRICT
RETURN clock_timestamp() + make_interval(secs => CASE WHEN is_first THEN term_s ELSE greatest(term_s, 300) END);

-- A token names its key by the id alone.
CREATE INDEX ON api_keys (id);

-- Which API keys were given a sandbox's tokens. The tokens themselves are derived, not stored.
CREATE TABLE token_holders (
    tenant_id  text NOT NULL,
    sandbox_id text NOT NULL,
    key_id     text NOT NULL,
    PRIMARY KEY (tenant_id, sandbox_id, key_id),
    FOREIGN KEY (tenant_id, sandbox_id) REFERENCES sandboxes (tenant_id, id) ON DELETE CASCADE,
    FOREIGN KEY (tenant_id, key_id) REFERENCES api_keys ON DELETE CASCADE
);
CALL isolate_tenants('token_holders');
