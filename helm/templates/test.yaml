{{- $ca := and .Values.tls.secret .Values.tls.caKey }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "proofd.metadata" (dict "root" . "suffix" "-test" "component" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "proofd.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "proofd.container" . | nindent 6 }}
      command:
        - sh
        - -c
        - | {{- .Files.Get "files/test.sh" | replace "$" "$$" | trim | nindent 10 }}
      env:
        {{- include "proofd.variables" (dict
          "NVIDIA_VISIBLE_DEVICES" "void"
          "SCHEME" (include "proofd.scheme" .)
          "HOST" (include "proofd.host" .)
          "PORT" (toJson .Values.service.port)
          "SERVER_NAME" (include "proofd.serverName" .)
          "CA" (ternary "" "/etc/proofd/tls/ca.crt" (empty $ca))
          "SECTOR_SIZE" (ternary (first .Values.keys.sectorSizes) "" (has "winning_post" .Values.keys.kinds))
        ) | trim | nindent 8 }}
        {{- if .Values.auth.enabled }}
        {{- include "proofd.secretVariable" (list "TOKEN" (include "proofd.tokenSecret" .) (first .Values.auth.keys)) | trim | nindent 8 }}
        {{- end }}
      resources:
        requests: {cpu: 100m}
        limits: {memory: 512Mi}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $ca }}
        - {name: tls, mountPath: /etc/proofd/tls, readOnly: true}
        {{- end }}
  volumes:
    - name: tmp
      emptyDir: {}
    {{- if $ca }}
    - name: tls
      secret:
        secretName: {{ quote .Values.tls.secret }}
        items:
          - {key: {{ quote $ca }}, path: ca.crt}
    {{- end }}
