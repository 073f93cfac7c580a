{{/* Variables from a dict, less the empty ones. Kubernetes would expand a $(NAME) in a value. */}}
{{- define "proofd.variables" -}}
{{- range $name, $value := . }}
{{- if $value }}
- name: {{ $name }}
  value: {{ replace "$" "$$" $value | toJson }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a variable's name, a Secret and its key. */}}
{{- define "proofd.secretVariable" }}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef:
      name: {{ index . 1 | quote }}
      key: {{ index . 2 | quote }}
{{- end }}

{{/* What the service's pods and the test's have in common. */}}
{{- define "proofd.pod" -}}
# A Service named proofd would otherwise put its own PROOFD_* variables among the settings.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $field := list "serviceAccountName" "nodeSelector" "tolerations" }}
{{- with get $.Values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "proofd.container" -}}
image: {{ include "proofd.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
{{- end }}

{{/*
A container that reads the keys, ending in its list of variables. Init containers ask for the same
GPUs as the service, which costs nothing, since a pod is given the most that any one step needs.
The image asks NVIDIA's runtime for every GPU. The device plugin overrides that in a container that
asks for some, and `void` does in one that asks for none.
*/}}
{{- define "proofd.prover" -}}
{{- $resources := deepCopy .Values.resources }}
{{- /* Kubernetes would request the whole limit. The default's upper half is for the page cache. */}}
{{- if eq $resources.limits.memory "64Gi" }}
{{- $resources = merge $resources (dict "requests" (dict "memory" "32Gi")) }}
{{- end }}
{{- with .Values.gpu.count }}
{{- $_ := set $resources.limits $.Values.gpu.resource (int .) }}
{{- end -}}
{{ include "proofd.container" . }}
resources: {{- toYaml $resources | nindent 2 }}
volumeMounts:
  - {name: keys, mountPath: /keys, readOnly: {{ .Values.keys.readOnly }}}
  - {name: data, mountPath: /data}
  - {name: tmp, mountPath: /tmp}
  - {name: settings, mountPath: /etc/proofd/settings, readOnly: true}
  {{- if .Values.tls.secret }}
  - {name: tls, mountPath: /etc/proofd/tls, readOnly: true}
  {{- end }}
  {{- if .Values.database.caSecret }}
  - {name: database, mountPath: /etc/proofd/database, readOnly: true}
  {{- end }}
  {{- if .Values.otlp.caSecret }}
  - {name: otlp, mountPath: /etc/proofd/otlp, readOnly: true}
  {{- end }}
env:
  - name: PROOFD_MEMORY_LIMIT
    valueFrom:
      resourceFieldRef: {resource: limits.memory, divisor: "1"}
  {{- include "proofd.variables" (dict
    "NVIDIA_VISIBLE_DEVICES" (ternary "void" "" (empty .Values.gpu.count))
    "PROOFD_CONFIG" "/etc/proofd/settings/proofd.toml"
    "PROOFD_PARAMS_DIR" "/keys"
    "PROOFD_DATA_DIR" "/data"
    "PROOFD_BACKEND" (ternary "cpu" "cuda" (empty .Values.gpu.count))
    "PROOFD_DEV_PARAMS" (toString .Values.keys.development)
    "PROOFD_GATEWAY" .Values.keys.gateway
    "PROOFD_LOG" .Values.log.filter
    "PROOFD_LOG_FORMAT" .Values.log.format
  ) | trim | nindent 2 }}
  {{- with .Values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The variables of `serve` alone. */}}
{{- define "proofd.serving" -}}
{{- $preload := list }}
{{- range $size := .Values.keys.sectorSizes }}
{{- range $.Values.keys.preload }}
{{- $preload = append $preload (print . ":" $size) }}
{{- end }}
{{- end }}
{{- include "proofd.variables" (dict
  "PROOFD_LISTEN" (print .Values.listenHost ":9830")
  "PROOFD_MAX_QUEUED" (toJson .Values.maxQueued)
  "PROOFD_DRAIN_TIMEOUT" (print (toJson .Values.drainSeconds) "s")
  "PROOFD_PRELOAD" (join "," $preload)
  "PROOFD_TRACE_URL" .Values.otlp.traceUrl
) }}

{{- if .Values.auth.enabled }}
{{- $tokens := list }}
{{- range $index, $key := .Values.auth.keys }}
{{- include "proofd.secretVariable" (list (print "TOKEN_" $index) (include "proofd.tokenSecret" $) $key) }}
{{- $tokens = append $tokens (printf "$(TOKEN_%d)" $index) }}
{{- end }}
- name: PROOFD_TOKEN
  value: {{ join "," $tokens | quote }}
{{- $named := list }}
{{- range $name, $entry := .Values.auth.named }}
{{- if has $name $.Values.auth.keys }}
{{- fail (printf "auth.named and auth.keys both have %s" $name) }}
{{- end }}
{{- $variable := print "NAMED_TOKEN_" (len $named) }}
{{- include "proofd.secretVariable" (list $variable (include "proofd.tokenSecret" $) $name) }}
{{- /* Three quotes let a token hold any punctuation, and end in a newline. */}}
{{- $fields := printf "token = '''$(%s)''', role = %q" $variable $entry.role }}
{{- with $entry.miners }}
{{- $fields = print $fields ", miners = " (toJson .) }}
{{- end }}
{{- $named = append $named (printf "%q = {%s}" $name $fields) }}
{{- end }}
{{- with $named }}
- name: PROOFD_NAMED_TOKENS
  value: {{ printf "{%s}" (join ", " .) | toJson }}
{{- end }}
{{- else }}
{{- include "proofd.variables" (dict "PROOFD_ALLOW_UNAUTHENTICATED" "true") }}
{{- end }}

{{- if .Values.tls.secret }}
{{- include "proofd.variables" (dict
  "PROOFD_TLS_CERT" "/etc/proofd/tls/tls.crt"
  "PROOFD_TLS_KEY" "/etc/proofd/tls/tls.key"
) }}
{{- end }}

{{- with .Values.database }}
{{- if .secret }}
{{- include "proofd.secretVariable" (list "PROOFD_DATABASE_URL" .secret .key) }}
{{- include "proofd.variables" (dict "PROOFD_LEASE" .lease) }}
{{- end }}
{{- end }}

{{- if .Values.grpc.enabled }}
{{- $isChosen := kindIs "bool" .Values.grpc.insecure }}
{{- if and (not $isChosen) (or .Values.auth.enabled .Values.tls.secret) }}
{{- fail "with tokens or TLS, choose grpc.insecure: true for Curio, which has neither, with grpc.allowFrom to limit who can reach the port; or false to guard gRPC as HTTP is" }}
{{- end }}
{{- include "proofd.variables" (dict
  "PROOFD_GRPC_LISTEN" (print .Values.listenHost ":9820")
  "PROOFD_GRPC_INSECURE" (ternary (toString .Values.grpc.insecure) "" $isChosen)
) }}
{{- end }}

{{- with .Values.otlp }}
{{- if .endpoint }}
{{- include "proofd.variables" (dict
  "OTEL_EXPORTER_OTLP_ENDPOINT" .endpoint
  "OTEL_EXPORTER_OTLP_CERTIFICATE" (ternary "" "/etc/proofd/otlp/ca.crt" (empty .caSecret))
  "OTEL_TRACES_SAMPLER" "parentbased_traceidratio"
  "OTEL_TRACES_SAMPLER_ARG" (toString .sampleRatio)
) }}
{{- with .headersSecret }}
{{- include "proofd.secretVariable" (list "OTEL_EXPORTER_OTLP_HEADERS" . "headers") }}
{{- end }}
- name: POD
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: NODE
  valueFrom:
    fieldRef: {fieldPath: spec.nodeName}
- name: OTEL_RESOURCE_ATTRIBUTES
  value: k8s.namespace.name={{ $.Release.Namespace }},k8s.pod.name=$(POD),k8s.node.name=$(NODE)
{{- end }}
{{- end }}
{{- end }}

{{/* JSON's strings, numbers, booleans and lists are TOML's too. */}}
{{- define "proofd.settings" -}}
{{- if not (or (hasKey .Values.settings "gpu_memory_limit") (hasKey .Values.settings "gpu-memory-limit")) }}
{{- print "gpu_memory_limit = \"all\"\n" }}
{{- end }}
{{- range $name, $value := .Values.settings }}
{{- if not (kindIs "invalid" $value) }}
{{- printf "%s = %s\n" $name (toJson $value) }}
{{- end }}
{{- end }}
{{- end }}

{{/* The spec of a claim, from `size` and `storageClass`. */}}
{{- define "proofd.claim" -}}
accessModes: [ReadWriteOnce]
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests:
    storage: {{ quote .size }}
{{- end }}
