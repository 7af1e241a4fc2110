{{/*
Names do not depend on the release. One operator serves the whole cluster, and with fixed names a second
release fails on the ClusterRole instead of competing for the same jobs.
*/}}

{{- define "steadytune.selector" -}}
app.kubernetes.io/name: steadytune
app.kubernetes.io/component: operator
{{- end }}

{{- define "steadytune.labels" -}}
{{ include "steadytune.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}
