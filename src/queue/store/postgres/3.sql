-- What a job is for. A job of an earlier format has none of these.
ALTER TABLE proofd_jobs
    ADD registered_proof text,
    ADD sector_number text,
    ADD partition_index bigint,
    -- Not text, which cannot hold a NUL.
    ADD request_id bytea;

CREATE INDEX proofd_jobs_by_sector ON proofd_jobs (sector_number) WHERE sector_number IS NOT NULL;
CREATE INDEX proofd_jobs_by_request ON proofd_jobs (request_id) WHERE request_id IS NOT NULL;
