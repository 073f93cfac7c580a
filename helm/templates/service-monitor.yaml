{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "proofd.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "proofd.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      scheme: {{ include "proofd.scheme" . }}
      interval: {{ quote .Values.serviceMonitor.interval }}
      {{- if .Values.auth.enabled }}
      authorization:
        credentials:
          name: {{ include "proofd.tokenSecret" . | quote }}
          key: {{ first .Values.auth.keys | quote }}
      {{- end }}
      {{- if .Values.tls.secret }}
      tlsConfig:
        serverName: {{ include "proofd.serverName" . | quote }}
        {{- with .Values.tls.caKey }}
        ca:
          secret:
            name: {{ quote $.Values.tls.secret }}
            key: {{ quote . }}
        {{- end }}
      {{- end }}
{{- end }}
