-- Where the site's snapshots are: one row, which the first server to start writes.
CREATE TABLE store_location (
    single        boolean PRIMARY KEY DEFAULT true CHECK (single),
    -- The id in the store's label.
    id            text NOT NULL,
    -- A bucket's address and credentials, sealed together under the appliance key, so that a change
    -- in the database cannot send them elsewhere. Without it, the store is the server's directory.
    sealed_bucket bytea
);

-- How many servers are present besides this one. Each shares this lock for as long as it is.
CREATE FUNCTION other_servers(own bigint) RETURNS bigint LANGUAGE sql VOLATILE AS $$
SELECT count(*) - is_present(own)::integer FROM pg_locks
WHERE locktype = 'advisory' AND classid = 'store_location'::regclass AND objsubid = 2
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) $$;
