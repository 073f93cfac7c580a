-- The jobs that some replica could take if it were idle, and when one last said so.
CREATE TABLE proofd_offers (
    key text,
    host_bytes bigint,
    offered_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (key, host_bytes)
);
