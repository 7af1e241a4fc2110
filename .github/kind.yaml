# Three nodes that share one folder of the host, which makes ReadWriteMany claims possible.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
    extraMounts: [{hostPath: /tmp/steadytune-volumes, containerPath: /volumes}]
  - role: worker
    extraMounts: [{hostPath: /tmp/steadytune-volumes, containerPath: /volumes}]
  - role: worker
    extraMounts: [{hostPath: /tmp/steadytune-volumes, containerPath: /volumes}]
