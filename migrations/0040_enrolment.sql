ALTER TABLE nodes
    -- The row stays, since sandboxes name it and its certificates must go on being refused.
    ADD revoked_at      timestamptz,
    -- When its newest certificate expires.
    ADD certified_until timestamptz,
    -- Why its last heartbeat was refused.
    ADD refusal         text,
    DROP CONSTRAINT nodes_name_key;
CREATE UNIQUE INDEX nodes_by_name ON nodes (name) WHERE revoked_at IS NULL;

-- One-time tokens, with which a host enrols itself.
CREATE TABLE node_tokens (
    id         text PRIMARY KEY,
    hash       bytea NOT NULL UNIQUE,
    -- The name that its node gets, if the operator chose one.
    name       text,
    expires_at timestamptz NOT NULL,
    -- The node that used it and the hash of its key, so that a lost answer can be given again.
    node_id    text REFERENCES nodes,
    node_key   bytea
);
