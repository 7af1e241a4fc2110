{{- if (.Values.prometheusRule).enabled }}
{{- $file := .Files.Get "alerts.yaml" | fromYaml }}
{{- $rules := dict }}
{{- range (first $file.groups).rules }}
{{- $_ := set $rules .alert . }}
{{- end }}
{{- range $name, $changes := .Values.prometheusRule.overrides }}
{{- if not (hasKey $rules $name) }}
{{- fail (printf "prometheusRule.overrides: there is no alert %s. Choose from %s." $name (keys $rules | sortAlpha | join ", ")) }}
{{- end }}
{{- $_ := mergeOverwrite (get $rules $name) $changes }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: steadytune
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge dict .Values.prometheusRule.labels (include "steadytune.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- toYaml $file | nindent 2 }}
{{- end }}
