# templates/alerts.yaml fills in the words in capitals.
#
# A count of jobs has no series until its first job, which `increase` therefore misses. The clauses
# with `unless` catch that one.
rules:
  - alert: ProofdDown
    expr: absent(up{SERIES} == 1)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: No replica answers.

  - alert: ProofdReplicaDown
    expr: up{SERIES} == 0 and on (job) up{SERIES} == 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.pod }} does not answer."

  - alert: ProofdReplicaNotReady
    expr: |-
      up{SERIES} == 1
      and on (pod) kube_pod_status_ready{namespace="NAMESPACE",condition="true"} == 0
    for: 10m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.pod }} runs, but can prove nothing. Its /readyz?for=any says why."

  - alert: ProofdDependencyFaulty
    expr: avg_over_time(proofd_dependency_faulty{SERIES}[2m]) > 0.5
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: The {{ $labels.dependency }} of {{ $labels.pod }} has a fault. Its /readyz says which.

  # A job that keeps meeting a fault is tried at least every 9 minutes.
  - alert: ProofdJobsSetBack
    expr: sum by (kind, dependency) (increase(proofd_job_setbacks_total{SERIES}[10m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.kind }} jobs keep going back to the queue, for a fault of the {{ $labels.dependency }}."

  # A prover that keeps failing is back in service for a moment between its faults.
  - alert: ProofdProverOut
    expr: avg_over_time(proofd_prover_ready{SERIES}[10m]) < 0.5
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Prover {{ $labels.prover }} of {{ $labels.pod }} is mostly out of service.

  - alert: ProofdWorkersDying
    expr: increase(proofd_prover_restarts_total{SERIES}[1h]) > 2.5
    labels: {severity: warning}
    annotations:
      summary: Prover {{ $labels.prover }} of {{ $labels.pod }} keeps losing its worker.

  - alert: ProofdPostFailed
    expr: |-
      sum by (kind) (
        increase(proofd_jobs_ended_total{SERIES,status="failed",kind=~".*_post"}[15m]) > 0
        or (proofd_jobs_ended_total{SERIES,status="failed",kind=~".*_post"} > 0
          unless proofd_jobs_ended_total{SERIES} offset 15m)
      )
    labels: {severity: critical}
    annotations:
      summary: A {{ $labels.kind }} job has failed.

  - alert: ProofdSealingFailed
    expr: |-
      sum by (kind) (
        increase(proofd_jobs_ended_total{SERIES,status="failed",kind!~".*_post"}[15m]) > 0
        or (proofd_jobs_ended_total{SERIES,status="failed",kind!~".*_post"} > 0
          unless proofd_jobs_ended_total{SERIES} offset 15m)
      )
    labels: {severity: warning}
    annotations:
      summary: A {{ $labels.kind }} job has failed.

  - alert: ProofdPostRefused
    expr: |-
      sum by (kind, code) (
        increase(proofd_submissions_refused_total{SERIES,kind=~".*_post"}[15m]) > 0
        or (proofd_submissions_refused_total{SERIES,kind=~".*_post"} > 0
          unless proofd_submissions_refused_total{SERIES} offset 15m)
      )
    labels: {severity: critical}
    annotations:
      summary: A {{ $labels.kind }} was refused with {{ $labels.code }}.

  - alert: ProofdSubmissionRefused
    expr: |-
      sum by (code) (
        increase(proofd_submissions_refused_total{SERIES,kind!~".*_post",code!~"queue_full|draining"}[15m]) > 0
        or (proofd_submissions_refused_total{SERIES,kind!~".*_post",code!~"queue_full|draining"} > 0
          unless proofd_submissions_refused_total{SERIES} offset 15m)
      )
    labels: {severity: warning}
    annotations:
      summary: A submission was refused with {{ $labels.code }}.

  - alert: ProofdGrpcCallsDenied
    expr: |-
      sum by (reason) (
        increase(proofd_calls_denied_total{SERIES,protocol="grpc"}[15m]) > 0
        or (proofd_calls_denied_total{SERIES,protocol="grpc"} > 0
          unless proofd_calls_denied_total{SERIES} offset 15m)
      )
    labels: {severity: critical}
    annotations:
      summary: A gRPC call was denied with {{ $labels.reason }}. Curio needs grpc.insecure.

  - alert: ProofdHttpCallsDenied
    expr: |-
      sum by (reason) (
        increase(proofd_calls_denied_total{SERIES,protocol="http"}[15m]) > 0
        or (proofd_calls_denied_total{SERIES,protocol="http"} > 0
          unless proofd_calls_denied_total{SERIES} offset 15m)
      )
    labels: {severity: warning}
    annotations:
      summary: An HTTP call was denied with {{ $labels.reason }}. The status page says whose.

  - alert: ProofdKeyUnusable
    expr: proofd_key_usable{SERIES} == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.pod }} cannot prove a {{ $labels.sector_size }} {{ $labels.kind }}."

  - alert: ProofdCanaryFailing
    expr: proofd_prover_canary_failing{SERIES} == 1
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: Prover {{ $labels.prover }} of {{ $labels.pod }} cannot prove a sample WinningPoSt.

  - alert: ProofdJobsStranded
    expr: max(proofd_jobs_stranded{SERIES}) > 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $value }} jobs wait that no prover can take."

  - alert: ProofdWinningPostSlow
    expr: |-
      increase(proofd_stage_seconds_count{SERIES,kind="winning_post",stage="total"}[15m])
        - ignoring (le) increase(proofd_stage_seconds_bucket{SERIES,le=~"8(\\.0)?"}[15m]) > 0.5
      or (proofd_stage_seconds_count{SERIES,kind="winning_post",stage="total"}
        > ignoring (le) proofd_stage_seconds_bucket{SERIES,le=~"8(\\.0)?"}
        unless proofd_stage_seconds_count{SERIES} offset 15m)
    labels: {severity: critical}
    annotations:
      summary: A WinningPoSt took more than 8 s on {{ $labels.pod }}.

  - alert: ProofdWindowPostSlow
    expr: |-
      increase(proofd_stage_seconds_count{SERIES,kind="window_post",stage="total"}[15m])
        - ignoring (le) increase(proofd_stage_seconds_bucket{SERIES,le=~"512(\\.0)?"}[15m]) > 0.5
      or (proofd_stage_seconds_count{SERIES,kind="window_post",stage="total"}
        > ignoring (le) proofd_stage_seconds_bucket{SERIES,le=~"512(\\.0)?"}
        unless proofd_stage_seconds_count{SERIES} offset 15m)
    labels: {severity: warning}
    annotations:
      summary: A WindowPoSt took more than 512 s on {{ $labels.pod }}.

  - alert: ProofdQueueNearlyFull
    expr: max(proofd_jobs_queued{SERIES}) > 0.8 * MAX_QUEUED
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} jobs wait, of at most MAX_QUEUED."

  # The canaries keep each prover a little busy.
  - alert: ProofdQueueStalled
    expr: |-
      max(proofd_jobs_queued{SERIES}) > 0
      and max(rate(proofd_prover_busy_seconds_total{SERIES}[5m])) < 0.01
    for: 10m
    labels: {severity: critical}
    annotations:
      summary: Jobs wait, and no prover works.

  - alert: ProofdMemoryNearLimit
    expr: proofd_host_bytes{SERIES} > 0.95 * proofd_job_budget_bytes{SERIES} / JOBS_SHARE
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.pod }} holds over 95% of its memory limit."
