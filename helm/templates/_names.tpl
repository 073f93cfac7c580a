{{/* A Service's name starts with a letter and has no dot, and a StatefulSet's fits 52 characters. */}}
{{- define "proofd.name" -}}
{{- $prefix := ternary "" "proofd-" (hasPrefix "proofd" .Release.Name) -}}
{{- print $prefix .Release.Name | replace "." "-" | trunc 52 | trimAll "-" -}}
{{- end }}

{{- define "proofd.release" -}}
app.kubernetes.io/name: proofd
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "proofd.selector" -}}
{{ include "proofd.release" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* Takes `root`, and optionally a `suffix` for the name, a `component` and more `labels`. */}}
{{- define "proofd.metadata" -}}
{{- $labels := include "proofd.release" .root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/component" (.component | default "server") -}}
{{- $_ = set $labels "app.kubernetes.io/managed-by" .root.Release.Service -}}
name: {{ include "proofd.name" .root }}{{ .suffix }}
namespace: {{ quote .root.Release.Namespace }}
labels: {{- merge $labels (.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "proofd.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end }}

{{- define "proofd.tokenSecret" -}}
{{ .Values.auth.secret | default (print (include "proofd.name" .) "-tokens") }}
{{- end }}

{{- define "proofd.scheme" -}}
http{{ if .Values.tls.secret }}s{{ end }}
{{- end }}

{{- define "proofd.host" -}}
{{ include "proofd.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "proofd.serverName" -}}
{{ .Values.tls.serverName | default (include "proofd.host" .) }}
{{- end }}

{{/* This release's series, by the labels that a ServiceMonitor gives them. */}}
{{- define "proofd.series" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "proofd.name" . }}"
{{- end }}
