# steadytune run examples/scripts/loop.yaml --output runs/loop
apiVersion: steadytune.dev/v1alpha1
kind: FineTuneJob
metadata: {name: loop}
spec:
  script: {path: loop.py}
  nodes: 2
