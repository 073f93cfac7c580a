{{- if .Values.dashboard.enabled }}
{{- $source := dict "type" "prometheus" "uid" "${source}" }}
{{- $panels := list }}
{{- range $index, $panel := (.Files.Get "files/panels.yaml" | fromYaml).panels }}
{{- $targets := list }}
{{- range $legend, $query := $panel.queries }}
{{- $targets = append $targets (dict
  "refId" (printf "%c" (add 65 (len $targets)))
  "datasource" $source
  "legendFormat" $legend
  "expr" (replace "SERIES" (include "proofd.series" $) $query)
) }}
{{- end }}
{{- $panels = append $panels (dict
  "id" (add1 $index)
  "type" "timeseries"
  "title" $panel.title
  "datasource" $source
  "gridPos" (dict "w" 8 "h" 8 "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)))
  "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
  "targets" $targets
) }}
{{- end }}
{{- $title := print .Release.Namespace "/" (include "proofd.name" .) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "proofd.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.dashboard.labels) | nindent 2 }}
data:
  # The sidecar puts the files of all namespaces in one folder.
  {{ replace "/" "." $title }}.json: |
    {{- dict
      "uid" (print "proofd-" (sha256sum $title | trunc 12))
      "title" $title
      "tags" (list "proofd")
      "schemaVersion" 39
      "graphTooltip" 1
      "refresh" "30s"
      "time" (dict "from" "now-6h" "to" "now")
      "templating" (dict "list" (list (dict "name" "source" "label" "Source" "type" "datasource" "query" "prometheus")))
      "panels" $panels
    | toPrettyJson | nindent 4 }}
{{- end }}
