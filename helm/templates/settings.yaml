apiVersion: v1
kind: ConfigMap
metadata: {{- include "proofd.metadata" (dict "root" .) | nindent 2 }}
data:
  proofd.toml: {{ include "proofd.settings" . | toJson }}
