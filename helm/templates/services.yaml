{{- define "proofd.service" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "proofd.metadata" . | nindent 2 }}
  {{- with .service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .service.type }}
  {{- /* With no other replica to go to, a job is better off waiting in this one than refused. */}}
  publishNotReadyAddresses: {{ empty .root.Values.database.secret }}
  selector: {{- include "proofd.selector" .root | nindent 4 }}
  ports:
    - {name: {{ .port }}, port: {{ int .service.port }}, targetPort: {{ .port }}}
{{- end }}

{{- include "proofd.service" (dict "root" . "port" "http" "service" .Values.service) }}

{{- /* Apart from the API's, so that publishing that does not publish a port with no token. */}}
{{- if .Values.grpc.enabled }}
{{- include "proofd.service" (dict "root" . "port" "grpc" "service" .Values.grpc.service "suffix" "-grpc" "component" "grpc") }}
{{- with .Values.grpc.allowFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "proofd.metadata" (dict "root" $) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "proofd.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 9830
    - ports:
        - port: 9820
      from: {{- toYaml . | nindent 8 }}
{{- end }}
{{- end }}
