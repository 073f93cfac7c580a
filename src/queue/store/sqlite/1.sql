CREATE TABLE jobs (
    -- The order of arrival.
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    -- A `Job` as JSON. The next three columns are read from it.
    job TEXT NOT NULL,
    id TEXT AS (job ->> 'id') STORED NOT NULL UNIQUE,
    kind TEXT AS (job ->> 'kind') STORED,
    miner_id TEXT AS (job -> 'miner_id') STORED,
    status TEXT NOT NULL,
    starts INTEGER NOT NULL DEFAULT 0,
    -- Unix time in milliseconds. Null until the job ends.
    ended_at INTEGER,
    idempotency_key BLOB UNIQUE,
    body_digest BLOB NOT NULL
) STRICT;

CREATE INDEX jobs_by_end ON jobs (ended_at);
