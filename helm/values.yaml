image:
  # No image is published: build docker/Dockerfile, and push it where the nodes can pull it.
  repository: proofd
  # Empty for the chart's appVersion.
  tag: ""
  # sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

# More than one needs a database.
replicas: 1

database:
  # A Secret with a postgres:// URL, which makes the replicas a fleet.
  secret: ""
  key: url
  # A Secret with a ca.crt, for a URL with sslrootcert=/etc/proofd/database/ca.crt.
  caSecret: ""
  lease: 30s

auth:
  # False lets anyone who can reach the Service use it.
  enabled: true
  # A Secret with the tokens. Empty, the chart makes one, with a random token for each key.
  secret: ""
  # Its keys, each with one token. All are accepted. Prometheus and `helm test` send the first.
  keys: [token]
  # Tokens with a name, a role (read, submit or admin) and optionally miners. Each is in the Secret, under
  # its name. For example: {grafana: {role: read}, sealer-1: {role: submit, miners: [f01000]}}.
  named: {}

tls:
  # A Secret with tls.crt and tls.key. With it the service speaks only TLS.
  secret: ""
  # For Prometheus and `helm test`: a name in the certificate (empty for NAME.NAMESPACE.svc), and
  # the Secret's key that holds its authority (empty for a public one).
  serverName: ""
  caKey: ca.crt

gpu:
  # For each replica. With 0 it proves on the CPU.
  count: 1
  resource: nvidia.com/gpu

resources:
  requests:
    cpu: 8
  limits:
    # The budget from which jobs are admitted. The page cache counts against it too, and a card
    # streams up to 42 GiB of a key through that. With this limit, the pod requests 32Gi.
    memory: 64Gi

keys:
  kinds: [porep, snap, window_post, winning_post]
  sectorSizes: [32GiB]
  # What a pod does first: `fetch` what is missing and check it all, only `verify`, or `none`.
  # Either reads a file through only if it has changed since the last check.
  # A volume that has derived keys in place of .params files needs `verify`, or those are fetched again.
  init: fetch
  # Where `fetch` downloads from, with commas between several. Empty for Filecoin's public gateways.
  gateway: ""
  # The kinds to derive faster keys for, once for each volume, before the pod serves: a list of porep,
  # snap and window_post, or [] for none. `auto` is all of them that are in `kinds`, if the pod has a GPU
  # and the volume can be written and has room. It never delays the restart of a single replica.
  derive: auto
  # Of the kinds, those whose keys are loaded before a replica is ready.
  preload: [winning_post]
  # Forgeable keys, which `fetch` then generates. The network accepts no proof made with them.
  development: false
  # Each replica gets a claim of this size and class, unless `volume` is set. An empty size is that of
  # the installed StatefulSet, which cannot change, or else 260Gi.
  size: ""
  storageClass: ""
  # Any source of a volume, such as {hostPath: {path: /var/tmp/filecoin-proof-parameters}}.
  volume: {}
  readOnly: false

data:
  # Without a database this is the queue, on a claim that outlives the release. With one it is an
  # emptyDir, which may grow to this size.
  size: 100Gi
  storageClass: ""
  # Any source of a volume, in place of either. Replicas cannot share one.
  volume: {}

# The jobs that may wait, in the whole fleet.
maxQueued: 1000
# How long running jobs get to end. The pod's grace period is 15 seconds more.
drainSeconds: 60

log:
  filter: info
  format: json

# Other settings of `serve`, as its TOML file names them, such as {retention: 48h}. `gpu_memory_limit` is
# `all` unless it is given here: give `auto` if pods share a GPU by time-slicing.
settings: {}
# Other variables of all its containers, in Kubernetes' form, such as a proxy for `fetch`.
env: []

# "[::]" in a cluster with IPv6.
listenHost: 0.0.0.0

service:
  type: ClusterIP
  port: 9830
  annotations: {}

# cuzk's protocol, on a Service of its own.
grpc:
  enabled: false
  # True for no token and no TLS on this port, as Curio needs. False gives it those of HTTP. With
  # `auth.enabled` or `tls.secret`, it must be one or the other.
  insecure: null
  # The peers of a NetworkPolicy that closes the port to all others, such as
  # [{ipBlock: {cidr: 10.1.0.0/16}}]. Empty for no policy.
  allowFrom: []
  service:
    type: ClusterIP
    port: 9820
    annotations: {}

otlp:
  # A receiver of OTLP over HTTP, such as http://jaeger:4318 or https://collector.example:4318.
  endpoint: ""
  # A Secret with a ca.crt, if the receiver's certificate is from a private authority.
  caSecret: ""
  # A Secret whose `headers` holds name=value,name=value.
  headersSecret: ""
  # The share of jobs that are traced, of those that come with no traceparent.
  sampleRatio: 1
  # Where the status page links to, such as https://jaeger.example/trace/{trace_id}.
  traceUrl: ""

# The first two ask /healthz, which answers while a key loads. Readiness asks /readyz?for=any, which
# waits for `keys.preload` for as long as that takes.
probes:
  startup: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120}
  liveness: {periodSeconds: 15, timeoutSeconds: 10, failureThreshold: 8}
  readiness: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# For the Prometheus Operator. `labels` are those by which your Prometheus selects such objects.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}
  # The names of alerts to leave out.
  without: []

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# A ScaledObject for KEDA, in place of `replicas`. It needs a database.
autoscaling:
  enabled: false
  # The Prometheus that scrapes the replicas, and a TriggerAuthentication if it takes a bearer token.
  prometheusUrl: ""
  authentication: ""
  minReplicas: 1
  maxReplicas: 8
  # There is one replica for this many jobs, waiting or running.
  jobsPerReplica: 20
  # How long fewer must have been enough before one is stopped.
  scaleDownSeconds: 900

# These go to the StatefulSet and its pods as they are.
runtimeClassName: ""
priorityClassName: ""
serviceAccountName: ""
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
affinity: {}
# One with no labelSelector gets the replicas'.
topologySpreadConstraints: []
podLabels: {}
podAnnotations: {}
updateStrategy:
  type: RollingUpdate
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
