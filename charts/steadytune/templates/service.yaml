apiVersion: v1
kind: Service
metadata:
  name: steadytune-metrics
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "steadytune.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "steadytune.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
