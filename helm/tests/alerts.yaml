# For `promtool test rules`, on the rules of a release named proofd in the namespace n. Each check
# lists all the alerts that fire.
rule_files: [rules.json]
tests:
  - name: A busy service in good health
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: kube_pod_status_ready{namespace="n",pod="a",condition="true"}
        values: 0x4 1x85
      - series: proofd_prover_ready{namespace="n",job="proofd",pod="a",prover="0"}
        values: 0x4 1x85
      - series: proofd_prover_restarts_total{namespace="n",job="proofd",pod="a",prover="0"}
        values: 0x9 1x9 2x70
      - series: proofd_prover_busy_seconds_total{namespace="n",job="proofd",pod="a",prover="0"}
        values: 0+59x90
      - series: proofd_jobs_queued{namespace="n",job="proofd",pod="a"}
        values: 600x90
      - series: proofd_jobs_queued{namespace="n",job="proofd",pod="b"}
        values: 600x90
      - series: proofd_jobs_ended_total{namespace="n",job="proofd",pod="a",kind="porep",status="succeeded"}
        values: 1+9x90
      - series: proofd_jobs_ended_total{namespace="n",job="proofd",pod="a",kind="window_post",status="cancelled"}
        values: 1+1x90
      - series: proofd_stage_seconds_count{namespace="n",job="proofd",pod="a",kind="winning_post",stage="total"}
        values: 1+1x90
      - series: proofd_stage_seconds_bucket{namespace="n",job="proofd",pod="a",kind="winning_post",stage="total",le="8.0"}
        values: 1+1x90
      - series: proofd_stage_seconds_count{namespace="n",job="proofd",pod="a",kind="window_post",stage="total"}
        values: 1+1x90
      - series: proofd_stage_seconds_bucket{namespace="n",job="proofd",pod="a",kind="window_post",stage="total",le="512.0"}
        values: 1+1x90
      - series: proofd_host_bytes{namespace="n",job="proofd",pod="a"}
        values: 750x90
      - series: proofd_job_budget_bytes{namespace="n",job="proofd",pod="a"}
        values: 600x90
      - series: up{namespace="other",job="proofd",pod="a"}
        values: 0x90
    promql_expr_test:
      - expr: &firing count by (alertname, pod, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples: []
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: One replica goes, and then the other
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 0x90
      - series: up{namespace="n",job="proofd",pod="b"}
        values: 1x29 0x60
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ProofdReplicaDown",pod="a"}', value: 1}
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="ProofdDown"}', value: 1}

  - name: A replica can prove nothing
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: kube_pod_status_ready{namespace="n",pod="a",condition="true"}
        values: 1x9 0x80
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ProofdReplicaNotReady",pod="a"}', value: 1}

  - name: A disk has a moment's fault, and the database a lasting one
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: proofd_dependency_faulty{namespace="n",job="proofd",pod="a",dependency="data_disk"}
        values: 0x8 1 0x80
      - series: proofd_dependency_faulty{namespace="n",job="proofd",pod="a",dependency="database"}
        values: 0x19 1x70
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ProofdDependencyFaulty",pod="a"}', value: 1}

  - name: A job meets one fault, and later a job keeps meeting them
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: proofd_job_setbacks_total{namespace="n",job="proofd",pod="a",kind="porep",dependency="prover"}
        values: 0x4 1x34 2x7 3x7 4x7 5x7
    promql_expr_test:
      - expr: *firing
        eval_time: 22m
        exp_samples: []
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="ProofdJobsSetBack",kind="porep"}', value: 1}

  - name: A GPU keeps failing
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: proofd_prover_ready{namespace="n",job="proofd",pod="a",prover="0"}
        values: 1x9 0x4 1 0x4 1 0x20
      - series: proofd_prover_restarts_total{namespace="n",job="proofd",pod="a",prover="0"}
        values: 0x9 3x5 4x5 5x20
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ProofdProverOut",pod="a"}', value: 1}
          - {labels: '{alertname="ProofdWorkersDying",pod="a"}', value: 1}

  - name: The first failure of a kind, and a later one
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: proofd_jobs_ended_total{namespace="n",job="proofd",pod="a",kind="window_post",status="failed"}
        values: _x10 1x29 2x50
      - series: proofd_jobs_ended_total{namespace="n",job="proofd",pod="a",kind="snap",status="failed"}
        values: _x10 1x29 2x50
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="ProofdPostFailed",kind="window_post"}', value: 1}
          - {labels: '{alertname="ProofdSealingFailed",kind="snap"}', value: 1}
      - expr: *firing
        eval_time: 30m
        exp_samples: []
      - expr: *firing
        eval_time: 42m
        exp_samples:
          - {labels: '{alertname="ProofdPostFailed",kind="window_post"}', value: 1}
          - {labels: '{alertname="ProofdSealingFailed",kind="snap"}', value: 1}
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: Refusals, a damaged key and jobs that no replica can take
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: proofd_submissions_refused_total{namespace="n",job="proofd",pod="a",kind="window_post",code="bad_sectors"}
        values: _x10 1x80
      - series: proofd_submissions_refused_total{namespace="n",job="proofd",pod="a",kind="unknown",code="malformed_request"}
        values: _x10 1x80
      - series: proofd_submissions_refused_total{namespace="n",job="proofd",pod="a",kind="porep",code="queue_full"}
        values: 1+1x90
      - series: proofd_key_usable{namespace="n",job="proofd",pod="a",kind="snap",sector_size="32GiB"}
        values: 1x39 0x50
      - series: proofd_jobs_stranded{namespace="n",job="proofd",pod="a"}
        values: 0x39 3x50
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="ProofdPostRefused",kind="window_post"}', value: 1}
          - {labels: '{alertname="ProofdSubmissionRefused"}', value: 1}
      - expr: *firing
        eval_time: 30m
        exp_samples: []
      - expr: *firing
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="ProofdKeyUnusable",kind="snap",pod="a"}', value: 1}
          - {labels: '{alertname="ProofdJobsStranded"}', value: 1}

  - name: One call with a wrong token, and later Curio is shut out
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: proofd_calls_denied_total{namespace="n",job="proofd",pod="a",protocol="http",reason="wrong_token"}
        values: _x10 1x80
      - series: proofd_calls_denied_total{namespace="n",job="proofd",pod="a",protocol="grpc",reason="no_token"}
        values: _x40 1+1x50
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="ProofdHttpCallsDenied"}', value: 1}
      - expr: *firing
        eval_time: 30m
        exp_samples: []
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="ProofdGrpcCallsDenied"}', value: 1}

  - name: A slow first PoSt, a fast one, and another slow one
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: proofd_stage_seconds_count{namespace="n",job="proofd",pod="a",kind="winning_post",stage="total"}
        values: _x10 1x19 2x9 3x40
      - series: proofd_stage_seconds_bucket{namespace="n",job="proofd",pod="a",kind="winning_post",stage="total",le="8.0"}
        values: _x10 0x19 1x50
      - series: proofd_stage_seconds_count{namespace="n",job="proofd",pod="a",kind="window_post",stage="total"}
        values: _x10 1x19 2x9 3x40
      - series: proofd_stage_seconds_bucket{namespace="n",job="proofd",pod="a",kind="window_post",stage="total",le="512.0"}
        values: _x10 0x19 1x50
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="ProofdWinningPostSlow",pod="a",kind="winning_post"}', value: 1}
          - {labels: '{alertname="ProofdWindowPostSlow",pod="a",kind="window_post"}', value: 1}
      - expr: *firing
        eval_time: 35m
        exp_samples: []
      - expr: *firing
        eval_time: 42m
        exp_samples:
          - {labels: '{alertname="ProofdWinningPostSlow",pod="a",kind="winning_post"}', value: 1}
          - {labels: '{alertname="ProofdWindowPostSlow",pod="a",kind="window_post"}', value: 1}
      - expr: *firing
        eval_time: 60m
        exp_samples: []

  - name: The queue fills, and then the prover stops
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: proofd_jobs_queued{namespace="n",job="proofd",pod="a"}
        values: 850x90
      - series: proofd_prover_busy_seconds_total{namespace="n",job="proofd",pod="a",prover="0"}
        values: 0+60x20 1200+0.03x70
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="ProofdQueueNearlyFull"}', value: 1}
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="ProofdQueueNearlyFull"}', value: 1}
          - {labels: '{alertname="ProofdQueueStalled"}', value: 1}

  - name: A canary fails once, and later for good
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: proofd_prover_canary_failing{namespace="n",job="proofd",pod="a",prover="0"}
        values: 0x9 1 0x19 1x59
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples: []
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="ProofdCanaryFailing",pod="a"}', value: 1}

  - name: Memory nears the limit
    interval: 1m
    input_series:
      - series: up{namespace="n",job="proofd",pod="a"}
        values: 1x90
      - series: proofd_host_bytes{namespace="n",job="proofd",pod="a"}
        values: 770x90
      - series: proofd_job_budget_bytes{namespace="n",job="proofd",pod="a"}
        values: 600x90
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ProofdMemoryNearLimit",pod="a"}', value: 1}
