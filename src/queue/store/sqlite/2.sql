-- What a job is for, as JSON. A job of the first format has none of these.
ALTER TABLE jobs ADD registered_proof TEXT AS (job -> '$.subject.registered_proof');
ALTER TABLE jobs ADD sector_number TEXT AS (job -> '$.subject.sector_number');
ALTER TABLE jobs ADD partition_index TEXT AS (job -> '$.subject.partition_index');
ALTER TABLE jobs ADD request_id TEXT AS (job -> '$.subject.request_id');

CREATE INDEX jobs_by_sector ON jobs (sector_number) WHERE sector_number IS NOT NULL;
CREATE INDEX jobs_by_request ON jobs (request_id) WHERE request_id IS NOT NULL;
