# pip install '.[trainer]' trl
# steadytune run examples/scripts/grpo.yaml --output runs/grpo
apiVersion: steadytune.dev/v1alpha1
kind: FineTuneJob
metadata: {name: grpo}
spec:
  script:
    path: grpo.py
    args: [HuggingFaceTB/SmolLM2-135M-Instruct, runs/grpo-adapter]
