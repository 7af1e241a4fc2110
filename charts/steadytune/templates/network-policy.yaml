{{- if (.Values.networkPolicy).enabled }}
# The operator makes the jobs' policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: steadytune-operator
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "steadytune.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "steadytune.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress:
    - ports: [{port: metrics}]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
{{- end }}
