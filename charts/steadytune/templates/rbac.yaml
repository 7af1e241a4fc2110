apiVersion: v1
kind: ServiceAccount
metadata:
  name: steadytune-operator
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "steadytune.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: steadytune-operator
  labels:
    {{- include "steadytune.labels" . | nindent 4 }}
rules:
  - apiGroups: [steadytune.dev]
    resources: [finetunejobs]
    verbs: [get, list, watch]
  - apiGroups: [steadytune.dev]
    resources: [finetunejobs/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: steadytune-operator
  labels:
    {{- include "steadytune.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: steadytune-operator
subjects:
  - kind: ServiceAccount
    name: steadytune-operator
    namespace: {{ .Release.Namespace }}
---
# The operator makes the key that the jobs' tokens are derived from. A key made by the chart would change
# with each render.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: steadytune-operator
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "steadytune.labels" . | nindent 4 }}
rules:
  # RBAC cannot limit `create` by name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [steadytune-key]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: steadytune-operator
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "steadytune.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: steadytune-operator
subjects:
  - kind: ServiceAccount
    name: steadytune-operator
    namespace: {{ .Release.Namespace }}
