{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "autoscaling.minReplicas is more than autoscaling.maxReplicas" }}
{{- end }}
{{- $series := include "proofd.series" $ }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "proofd.metadata" (dict "root" $) | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: StatefulSet
    name: {{ include "proofd.name" $ }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote .prometheusUrl }}
        # Every replica reports the whole queue. Running jobs count, or a busy fleet would seem idle.
        query: {{ printf "max(proofd_jobs_queued{%s}) + sum(proofd_jobs_running{%s})" $series $series | quote }}
        threshold: {{ toJson .jobsPerReplica | quote }}
        # No figures is not the same as no jobs.
        ignoreNullValues: "false"
        {{- if .authentication }}
        authModes: bearer
      authenticationRef:
        name: {{ quote .authentication }}
        {{- end }}
{{- end }}
{{- end }}
