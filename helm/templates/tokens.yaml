{{- if and .Values.auth.enabled (not .Values.auth.secret) }}
{{- $before := lookup "v1" "Secret" .Release.Namespace (include "proofd.tokenSecret" .) }}
apiVersion: v1
kind: Secret
metadata: {{- include "proofd.metadata" (dict "root" . "suffix" "-tokens") | nindent 2 }}
data:
  {{- range concat .Values.auth.keys (keys (.Values.auth.named | default dict) | sortAlpha) }}
  {{ quote . }}: {{ dig "data" . (randAlphaNum 32 | b64enc) $before | quote }}
  {{- end }}
{{- end }}
