# Generated from charts/steadytune by `make generate`. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: steadytune-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Source: steadytune/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: steadytune-operator
  namespace: steadytune-system
  labels:
    app.kubernetes.io/name: steadytune
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
---
# Source: steadytune/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: steadytune-operator
  labels:
    app.kubernetes.io/name: steadytune
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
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
    verbs: [create]
---
# Source: steadytune/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: steadytune-operator
  labels:
    app.kubernetes.io/name: steadytune
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: steadytune-operator
subjects:
  - kind: ServiceAccount
    name: steadytune-operator
    namespace: steadytune-system
---
# Source: steadytune/templates/rbac.yaml
# The operator makes the key that the jobs' tokens are derived from. A key made by the chart would change
# with each render.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: steadytune-operator
  namespace: steadytune-system
  labels:
    app.kubernetes.io/name: steadytune
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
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
# Source: steadytune/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: steadytune-operator
  namespace: steadytune-system
  labels:
    app.kubernetes.io/name: steadytune
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: steadytune-operator
subjects:
  - kind: ServiceAccount
    name: steadytune-operator
    namespace: steadytune-system

---
# Source: steadytune/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: steadytune-metrics
  namespace: steadytune-system
  labels:
    app.kubernetes.io/name: steadytune
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: steadytune
    app.kubernetes.io/component: operator
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}

---
# Source: steadytune/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: steadytune-operator
  namespace: steadytune-system
  labels:
    app.kubernetes.io/name: steadytune
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
spec:
  # There is no leader election, so the old pod goes before the new one comes.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: steadytune
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: steadytune
        app.kubernetes.io/component: operator
        app.kubernetes.io/version: "0.1.0"
    spec:
      serviceAccountName: steadytune-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: "steadytune-operator:0.1.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: STEADYTUNE_TRAINER_IMAGE
              value: "steadytune-trainer:0.1.0"
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8081}
          # The pod is Ready once this passes, so `helm --wait` ends only when the operator works.
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 50m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
      tolerations:
      - effect: NoExecute
        key: node.kubernetes.io/not-ready
        operator: Exists
        tolerationSeconds: 30
      - effect: NoExecute
        key: node.kubernetes.io/unreachable
        operator: Exists
        tolerationSeconds: 30
