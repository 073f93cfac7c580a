{{- /* Not one of the StatefulSet's claims, which cannot change, so that a release can join a fleet. */}}
{{- if not (or .Values.database.secret .Values.data.volume) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "proofd.metadata" (dict "root" . "suffix" "-data") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec: {{- include "proofd.claim" .Values.data | nindent 2 }}
{{- end }}
