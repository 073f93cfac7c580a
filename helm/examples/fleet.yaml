# A fleet that grows with its queue, with traces, alerts and a dashboard.
database:
  secret: proofd-database
runtimeClassName: nvidia
otlp:
  endpoint: http://jaeger.monitoring:4318
serviceMonitor:
  enabled: true
alerts:
  enabled: true
dashboard:
  enabled: true
autoscaling:
  enabled: true
  prometheusUrl: http://prometheus-operated.monitoring:9090
  minReplicas: 2
