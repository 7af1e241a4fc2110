apiVersion: steadytune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: tiny
spec:
  checkpoint:
    everySteps: 4
  data:
    eval: pairs.jsonl
    train: pairs.jsonl
  evaluation:
    everySteps: 4
  lora:
    rank: 3
  model:
    name: model
  nodes: 2
  preference: {}
  training:
    batchSize: 4
    epochs: 3
    learningRate: 0.003
    microBatchTokens: 48
    warmupSteps: 2
