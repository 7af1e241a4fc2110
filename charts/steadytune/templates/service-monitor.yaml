{{- if (.Values.serviceMonitor).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: steadytune
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge dict .Values.serviceMonitor.labels (include "steadytune.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "steadytune.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval | default "30s" }}
      # Or `namespace` would be the operator's and not the job's.
      honorLabels: true
      # A job's counters go on across the operator's pods, so their series must not name the pod.
      relabelings:
        - {action: labeldrop, regex: pod}
        - {action: replace, targetLabel: instance, replacement: steadytune-metrics.{{ .Release.Namespace }}}
{{- end }}
