CREATE TABLE proofd_jobs (
    -- The order of arrival.
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id uuid NOT NULL UNIQUE,
    -- A `Job` as JSON. Not jsonb, which refuses a NUL that an error may quote.
    job text NOT NULL,
    kind text NOT NULL,
    miner_id text NOT NULL,
    status text NOT NULL DEFAULT 'queued',
    idempotency_key bytea UNIQUE,
    body_digest bytea,

    -- What a replica needs to claim it, and its place in the queue.
    key text NOT NULL,
    host_bytes bigint NOT NULL,
    urgency smallint NOT NULL,
    deadline_ms bigint NOT NULL,

    -- The fence: only the holder of the latest claim may write.
    claims integer NOT NULL DEFAULT 0,
    -- The claims, but for those that a stopping replica handed back.
    starts integer NOT NULL DEFAULT 0,

    -- By the database's clock.
    accepted_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    lease_ends_at timestamptz,
    ended_at timestamptz
) WITH (
    -- Room in each page for renewals, and vacuums that do not wait on the count of ended jobs.
    fillfactor = 70, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000
);

CREATE INDEX proofd_jobs_by_rank ON proofd_jobs (key, urgency DESC, deadline_ms, number)
    WHERE status = 'queued';
CREATE INDEX proofd_jobs_by_age ON proofd_jobs (key, number) WHERE status = 'queued';
CREATE INDEX proofd_jobs_by_status ON proofd_jobs (status, number);
CREATE INDEX proofd_jobs_by_end ON proofd_jobs (ended_at) WHERE ended_at IS NOT NULL;

-- The request of each job that has not ended, in parts that are each a zstd frame.
CREATE TABLE proofd_requests (
    id uuid,
    part integer,
    bytes bytea NOT NULL,
    PRIMARY KEY (id, part)
) WITH (autovacuum_vacuum_scale_factor = 0.05, toast.autovacuum_vacuum_cost_delay = 0);

ALTER TABLE proofd_requests ALTER bytes SET STORAGE EXTERNAL;
