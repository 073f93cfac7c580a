# Every option at once, with values that YAML, Helm or Kubernetes could take for something else.
image:
  repository: registry.example:5000/proofd
  tag: "1.10"
  pullSecrets: ["007"]
replicas: 3
database: {secret: "true", key: "null", caSecret: "1e3", lease: 1m30s}
auth:
  secret: "123"
  keys: ["no", next]
  named:
    a.b: {role: read}
    "7": {role: submit, miners: [f01000, 3000000]}
tls: {secret: "off", serverName: proofd.example, caKey: authority.pem}
gpu: {count: 2, resource: nvidia.com/mig-3g.40gb}
resources:
  limits: {memory: 96Gi}
keys:
  sectorSizes: [32GiB, 64GiB]
  gateway: "https://keys.example/ipfs/#$(HOME)"
  derive: [porep]
  preload: [winning_post, window_post]
  size: 1Ti
  storageClass: "1"
maxQueued: 2000000
drainSeconds: 300
log: {filter: "proofd=debug,[job{id=1}]=trace"}
settings:
  retention: 48h
  max_body_size: 4000000000
  timeline: true
  devices: [0, 1]
env:
  - {name: HTTPS_PROXY, value: "http://proxy.example:3128"}
listenHost: "[::]"
service: {type: LoadBalancer, port: 443, annotations: {example.com/internal: "true"}}
grpc:
  enabled: true
  insecure: true
  allowFrom:
    - ipBlock: {cidr: 10.1.0.0/16}
otlp:
  endpoint: https://jaeger:4318
  caSecret: "0"
  headersSecret: otlp
  sampleRatio: 0
  traceUrl: "https://traces.example/?q={\"id\": '{trace_id}'} #{{ x }}"
disruptionBudget: {maxUnavailable: 25%}
serviceMonitor: {enabled: true, labels: {release: "1"}}
alerts: {enabled: true, without: [ProofdSealingFailed]}
dashboard: {enabled: true}
runtimeClassName: nvidia
priorityClassName: proving
serviceAccountName: "0"
nodeSelector: {nvidia.com/gpu.present: "true"}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: nvidia.com/gpu.memory, operator: Gt, values: ["24000"]}
topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}
podLabels: {team: "yes", app.kubernetes.io/name: other}
podAnnotations: {note: "a: b\nc"}
