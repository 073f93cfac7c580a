-- When a lease was last given or renewed. If that is in the future, the clock has been set back.
ALTER TABLE proofd_jobs ADD renewed_at timestamptz;

-- So that a list reads only the jobs that have its filter's value.
CREATE INDEX proofd_jobs_by_kind ON proofd_jobs (kind, number);
CREATE INDEX proofd_jobs_by_miner ON proofd_jobs (miner_id, number);
CREATE INDEX proofd_jobs_by_type ON proofd_jobs (registered_proof, number);
CREATE INDEX proofd_jobs_by_partition ON proofd_jobs (partition_index, number)
    WHERE partition_index IS NOT NULL;
