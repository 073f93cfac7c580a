{{- if .Values.alerts.enabled }}
{{- $file := .Files.Get "files/alerts.yaml"
  | replace "SERIES" (include "proofd.series" .)
  | replace "NAMESPACE" .Release.Namespace
  | replace "MAX_QUEUED" (toJson .Values.maxQueued)
  | replace "JOBS_SHARE" (ternary "(2 / 8)" "(6 / 8)" (empty .Values.gpu.count))
  | fromYaml
}}
{{- $names := list }}
{{- $rules := list }}
{{- range $file.rules }}
{{- $names = append $names .alert }}
{{- if not (has .alert $.Values.alerts.without) }}
{{- $_ := merge .labels (dict "namespace" $.Release.Namespace "job" (include "proofd.name" $)) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- range .Values.alerts.without }}
{{- if not (has . $names) }}
{{- fail (printf "alerts.without has %s, which is not one of %s" . (join ", " $names)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "proofd.metadata" (dict "root" . "labels" .Values.alerts.labels) | nindent 2 }}
spec:
  groups:
    - name: proofd
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
