apiVersion: steadytune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: tiny
spec:
  checkpoint:
    everySteps: 4
  data:
    eval: eval.jsonl
    sources:
    - path: train.jsonl
      repeat: 0.7
    - path: more.jsonl
  evaluation:
    everySteps: 4
  lora:
    rank: 3
  model:
    addTokens:
    - red cat
    - <tool>
    name: model
  nodes: 2
  training:
    batchSize: 4
    epochs: 3
    learningRate: 0.003
    microBatchTokens: 48
    warmupSteps: 2
