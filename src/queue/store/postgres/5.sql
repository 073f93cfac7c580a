-- What each running replica last said of itself, as JSON.
CREATE TABLE proofd_replicas (
    id uuid PRIMARY KEY,
    report text NOT NULL,
    reported_at timestamptz NOT NULL DEFAULT now()
);
