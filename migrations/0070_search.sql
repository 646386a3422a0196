-- Indexes for finding a part of a text.

CREATE INDEX ON audit_entries (tenant_id, actor, seq) WHERE seq IS NOT NULL;

CREATE FUNCTION searched_text(id text, template text, metadata jsonb) RETURNS text LANGUAGE sql IMMUTABLE
RETURN lower(id || ' ' || template
    || coalesce((SELECT string_agg(' ' || key || '=' || value, '') FROM jsonb_each_text(metadata)), ''));

-- The pending list is short, since whichever create fills it also has to merge it.
DO $$ BEGIN
    CREATE EXTENSION IF NOT EXISTS pg_trgm;
    EXECUTE format(
        'CREATE INDEX ON sandboxes USING gin (searched_text(id, template, metadata) %s.gin_trgm_ops)
             WITH (gin_pending_list_limit = 128)',
        (SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'pg_trgm'));
EXCEPTION WHEN feature_not_supported OR undefined_file OR insufficient_privilege THEN
    RAISE WARNING 'without pg_trgm, searching sandboxes reads them all: %', SQLERRM;
END $$;
