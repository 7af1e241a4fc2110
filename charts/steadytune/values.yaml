crd:
  # Whether the chart installs and upgrades the FineTuneJob CRD. It never removes it.
  install: true

operator:
  # A full image reference. Empty: steadytune-operator:<appVersion>.
  image: ""
  imagePullPolicy: IfNotPresent
  # Such as [{name: registry}]. Jobs name their own, in spec.podTemplate.
  imagePullSecrets: []
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  # Training goes on without the operator, but no restart does. Give it a class above the jobs'.
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  # By default a pod stays on a lost node for 300 seconds, and jobs that lost a pod with it would wait as long.
  tolerations:
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
    - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}

trainer:
  # A full image reference, for jobs that set no spec.image. Empty: steadytune-trainer:<appVersion>.
  image: ""
