{{- if (.Values.networkPolicy).enabled }}
{{- $namespaces := .Values.networkPolicy.namespaces | default .Values.namespaces }}
{{- if not $namespaces }}
{{- fail "networkPolicy: a policy covers one namespace. List those that run jobs in networkPolicy.namespaces." }}
{{- end }}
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
  ingress:
    - ports: [{port: metrics}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- range $namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: steadytune-jobs
  namespace: {{ quote . }}
  labels:
    {{- include "steadytune.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions: [{key: steadytune.dev/job-uid, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
          podSelector:
            matchLabels:
              {{- include "steadytune.selector" $ | nindent 14 }}
      ports: [{port: 8700}]
    # c10d listens on 29500, but gloo and NCCL on any free port. None of them authenticates.
    - from:
        - podSelector:
            matchExpressions: [{key: steadytune.dev/job-uid, operator: Exists}]
{{- end }}
{{- end }}
