{{- /*
A StatefulSet lets each replica keep its keys, and stops a pod before it starts that pod's successor,
which needs its GPUs and its data folder.
*/}}
{{- $keys := deepCopy .Values.keys }}
{{- $derivesIfAble := kindIs "string" $keys.derive }}
{{- if $derivesIfAble }}
{{- $isAble := and .Values.gpu.count (not $keys.readOnly) (ne $keys.init "none") }}
{{- $_ := set $keys "derive" (ternary (without $keys.kinds "winning_post") list (not (not $isAble))) }}
{{- end }}
{{- if not $keys.size }}
{{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "proofd.name" .) }}
{{- $claim := dig "spec" "volumeClaimTemplates" list $installed | first | default dict }}
{{- $_ := set $keys "size" (dig "spec" "resources" "requests" "storage" "260Gi" $claim) }}
{{- end }}
{{- range $list := list "preload" "derive" }}
{{- range get $keys $list }}
{{- if not (has . $keys.kinds) }}
{{- fail (printf "keys.%s has %s, which is not in keys.kinds" $list .) }}
{{- end }}
{{- end }}
{{- end }}
{{- $steps := list }}
{{- if and $keys.development (ne $keys.init "none") }}
{{- $steps = append $steps (list "generate" $keys.kinds) }}
{{- else if eq $keys.init "fetch" }}
{{- $steps = append $steps (list "fetch" $keys.kinds "--digest-dir=/data/digests") }}
{{- else if eq $keys.init "verify" }}
{{- $steps = append $steps (list "verify" $keys.kinds "--digest-dir=/data/digests" "--changed") }}
{{- end }}
{{- with $keys.derive }}
{{- $steps = append $steps (list "derive" .) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "proofd.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  serviceName: {{ include "proofd.name" . }}
  podManagementPolicy: Parallel
  updateStrategy: {{- toYaml .Values.updateStrategy | nindent 4 }}
  selector:
    matchLabels: {{- include "proofd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "proofd.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- $own := dict
        "checksum/settings" (include "proofd.settings" . | sha256sum)
        "kubectl.kubernetes.io/default-container" "proofd"
      }}
      annotations: {{- merge $own .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "proofd.pod" . | nindent 6 }}
      {{- range $field := list "runtimeClassName" "priorityClassName" "affinity" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      {{- $replicas := dict "matchLabels" (include "proofd.selector" $ | fromYaml) }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $replicas) | toJson }}
        {{- end }}
      {{- end }}
      # Beside the drain: 5 s before it, and after it 3 to hand jobs back, 1 for answers and 2 for spans.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      {{- with $steps }}
      initContainers:
        {{- range $size := $keys.sectorSizes }}
        {{- range $steps }}
        - name: {{ first . }}-{{ lower $size }}
          {{- if and $derivesIfAble (eq (first .) "derive") }}
          # A single replica that has served before may be awaited by a PoSt. One that cannot derive a key,
          # as for lack of room, serves with the public one.
          command: [sh, -c, '[ -e /data/jobs.sqlite ] || proofd "$@" || true', sh]
          {{- end }}
          args: {{ concat (list "params" (first .) "--kind" (index . 1 | join ",") "--sector-size" $size) (slice . 2) | toJson }}
          {{- include "proofd.prover" $ | nindent 10 }}
        {{- end }}
        {{- end }}
      {{- end }}
      containers:
        - name: proofd
          args: [serve]
          {{- include "proofd.prover" . | nindent 10 }}
            {{- include "proofd.serving" . | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 9830}
            {{- if .Values.grpc.enabled }}
            - {name: grpc, containerPort: 9820}
            {{- end }}
          {{- range $probe, $path := dict "startup" "/healthz" "liveness" "/healthz" "readiness" "/readyz?for=any" }}
          {{ $probe }}Probe:
            httpGet: {path: {{ quote $path }}, port: http, scheme: {{ include "proofd.scheme" $ | upper }}}
            {{- with get $.Values.probes $probe }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          lifecycle:
            # An idle service exits at once, before every node has stopped routing to it.
            preStop:
              exec:
                command: [sleep, "5"]
      volumes:
        {{- with $keys.volume }}
        - name: keys
          {{- toYaml . | nindent 10 }}
        {{- end }}
        - name: data
          {{- if .Values.data.volume }}
          {{- toYaml .Values.data.volume | nindent 10 }}
          {{- else if .Values.database.secret }}
          emptyDir:
            sizeLimit: {{ quote .Values.data.size }}
          {{- else }}
          persistentVolumeClaim:
            claimName: {{ include "proofd.name" . }}-data
          {{- end }}
        - name: tmp
          emptyDir: {}
        - name: settings
          configMap:
            name: {{ include "proofd.name" . }}
        {{- with .Values.tls.secret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- range $name, $secret := dict "database" .Values.database.caSecret "otlp" .Values.otlp.caSecret }}
        {{- with $secret }}
        - name: {{ $name }}
          secret:
            secretName: {{ quote . }}
            items:
              - {key: ca.crt, path: ca.crt}
        {{- end }}
        {{- end }}
  {{- if not $keys.volume }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: keys
      spec: {{- include "proofd.claim" $keys | nindent 8 }}
  {{- end }}
