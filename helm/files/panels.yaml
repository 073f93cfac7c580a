# The dashboard's graphs, three to a row, each with its queries by legend. templates/dashboard.yaml
# fills in SERIES.
panels:
  - title: Jobs
    unit: short
    queries:
      waiting: max(proofd_jobs_queued{SERIES})
      running: sum(proofd_jobs_running{SERIES})
  - title: Jobs ended, a minute
    unit: short
    queries:
      "{{kind}} {{status}}": 60 * sum by (kind, status) (rate(proofd_jobs_ended_total{SERIES}[$__rate_interval]))
  - title: Replicas and provers
    unit: short
    queries:
      replicas that answer: sum(up{SERIES})
      provers: count(proofd_prover_ready{SERIES})
      provers in service: sum(proofd_prover_ready{SERIES})
  - title: Time to a proof, 95th percentile
    unit: s
    queries:
      "{{kind}}": histogram_quantile(0.95, sum by (kind, le) (rate(proofd_stage_seconds_bucket{SERIES,stage="total"}[$__rate_interval])))
  - title: Time in the queue, 95th percentile
    unit: s
    queries:
      "{{kind}}": histogram_quantile(0.95, sum by (kind, le) (rate(proofd_stage_seconds_bucket{SERIES,stage="queued"}[$__rate_interval])))
  - title: Mean time of a stage
    unit: s
    queries:
      "{{kind}} {{stage}}": >-
        sum by (kind, stage) (rate(proofd_stage_seconds_sum{SERIES,stage!~"total|queued"}[$__rate_interval]))
        / sum by (kind, stage) (rate(proofd_stage_seconds_count{SERIES}[$__rate_interval]))
  - title: Provers busy
    unit: percentunit
    queries:
      "{{pod}} {{prover}}": rate(proofd_prover_busy_seconds_total{SERIES}[$__rate_interval])
  - title: Copies to the GPU
    unit: binBps
    queries:
      "{{pod}} {{prover}}": rate(proofd_prover_uploaded_bytes_total{SERIES}[$__rate_interval])
  - title: Workers lost in the last hour
    unit: short
    queries:
      "{{pod}} {{prover}}": increase(proofd_prover_restarts_total{SERIES}[1h])
  - title: Jobs' memory budget taken
    unit: percentunit
    queries:
      "{{pod}}": proofd_job_used_bytes{SERIES} / proofd_job_budget_bytes{SERIES}
  - title: Host memory
    unit: bytes
    queries:
      "{{pod}}": proofd_host_bytes{SERIES}
  - title: Jobs running
    unit: short
    queries:
      "{{pod}}": proofd_jobs_running{SERIES}
