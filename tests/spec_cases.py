"""Specs that both pydantic and the API server must judge alike."""

MINIMAL = {"model": {"name": "m"}, "data": {"train": "t.jsonl"}, "storage": {"claimName": "data"}}

# A change to MINIMAL, and what both of their messages must contain.
INVALID = [
    ({"model": None}, "model"),
    ({"data": {"train": ""}}, "spec.data.train"),
    ({"training": {"learningrate": 1}}, "learningrate"),
    ({"training": {"learningRate": 0}}, "spec.training.learningRate"),
    ({"training": {"batchSize": "8"}}, "spec.training.batchSize"),
    ({"training": {"batchSize": True}}, "spec.training.batchSize"),
    ({"training": {"betas": [0.9]}}, "spec.training.betas"),
    ({"training": {"betas": [0.9, 1]}}, "spec.training.betas"),
    ({"training": {"schedule": "cosin"}}, "cosine"),
    ({"training": {"epochs": 1, "maxSteps": 5}}, "set epochs or maxSteps, not both"),
    ({"checkpoint": {"every": "1m", "everySteps": 5}}, "set everySteps or every, not both"),
    ({"checkpoint": {"every": "10 minutes"}}, "spec.checkpoint.every"),
    ({"checkpoint": {"keepLast": 0}}, "spec.checkpoint.keepLast"),
    ({"recovery": {"hangTimeout": "0s"}}, "must be longer than zero"),
    ({"lora": {"dropout": 1}}, "spec.lora.dropout"),
    ({"lora": {"targets": []}}, "spec.lora.targets"),
    ({"lora": {"targets": ["all-linear", "q_proj"]}}, "cannot be combined"),
    ({"data": {"columns": {"prompt": "q"}}}, "both prompt and completion"),
    ({"data": {"columns": {"prompt": "q", "completion": "a", "messages": "m"}}}, "set either messages"),
    ({"data": {"columns": {}}}, "set either messages"),
    ({"evaluation": {"everySteps": 5}}, "needs data.eval"),
    ({"evaluation": {"earlyStopPatience": 2}}, "earlyStopPatience needs data.eval"),
    ({"checkpoint": {"keepBest": 1}}, "keepBest needs data.eval"),
    ({"export": {"select": "best"}}, "export.select: best needs data.eval"),
    (
        {"export": {"select": "best"}, "data": {"evalFraction": 0.1}, "checkpoint": {"enabled": False}},
        "needs checkpoints",
    ),
    ({"export": {"merge": True}}, "export.merge needs lora"),
    ({"model": {"quantization": {}}}, "model.quantization needs lora"),
    ({"model": {"quantization": {"type": "int8"}}, "lora": {}}, "nf4"),
    ({"model": {"quantization": {"targets": ["all-linear", "a"]}}, "lora": {}}, "cannot be combined"),
    ({"model": {"tokenSecret": {"key": "token"}}}, "spec.model.tokenSecret.name"),
    ({"training": {"warmupSteps": 1, "warmupRatio": 0.1}}, "set warmupSteps or warmupRatio, not both"),
    ({"training": {"minLearningRate": 0, "schedule": "constant"}}, "no effect on a constant schedule"),
    ({"training": {"minLearningRate": 1e-4}}, "minLearningRate is above the peak"),
    ({"training": {"minLearningRate": 2, "learningRate": 1}}, "minLearningRate is above the peak"),
    ({"startFrom": {"run": "r", "step": "first"}}, "step must be a number from 1, best or last"),
    ({"startFrom": {"run": "r", "step": 0}}, "step must be a number from 1, best or last"),
    ({"startFrom": {"run": "r", "step": 1.5}}, "spec.startFrom.step"),
    ({"tracking": {"mlflow": {"uri": "https://me:secret@mlflow"}}}, "uri must hold no password"),
    ({"tracking": {"mlflow": {"passwordSecret": {"name": "s"}}}}, "passwordSecret needs username"),
    ({"storage": {"path": "/runs"}}, "relative to the volume's root"),
    ({"storage": {"path": "runs/../../x"}}, "relative to the volume's root"),
    ({"resources": {"limit": {}}}, "limit"),
    ({"podTemplate": {"containers": []}}, "containers"),
]

VALID = [
    {},
    {"lora": {}},
    {
        "lora": {"alpha": 32, "targets": ["q_proj", "v_proj"]},
        "training": {"learningRate": 1e-4, "maxSteps": 5},
    },
    {"checkpoint": {"every": "1h30m"}, "recovery": {"hangTimeout": "0.5s"}},
    {"lora": {}, "training": {"minLearningRate": 1e-4, "warmupRatio": 0}, "model": {"quantization": {}}},
    {"training": {"minLearningRate": 0, "learningRate": 1}, "startFrom": {"run": "r", "step": 1500}},
    {"startFrom": {"run": "r"}, "data": {"evalFraction": 0.1}, "export": {"select": "best"}},
    {"storage": {"path": "runs/a..b"}},
    {
        "resources": {"limits": {"nvidia.com/gpu": 8, "cpu": 0.5}},
        "podTemplate": {"spec": {"nodeSelector": {"a": "b"}}},
    },
]

# An edit of MINIMAL, and whether it is allowed: it is if it leaves the recipe and the storage alone.
EDITS = [
    ({"training": {"epochs": 5, "microBatchTokens": 9, "activationCheckpointing": True}}, True),
    ({"training": {"seed": 42}, "nodes": 3, "suspend": True, "checkpoint": {"keepLast": 9}}, True),
    ({"model": {"name": "moved"}, "data": {"train": "moved.jsonl"}}, True),
    ({"training": {"tensorParallel": 2, "sharding": "hybrid"}, "tracking": {"wandb": {}}}, True),
    ({"model": {"tokenSecret": {"name": "hf"}, "trustRemoteCode": True}}, True),
    ({"startFrom": {"run": "r"}}, False),
    ({"training": {"warmupRatio": 0.1}}, False),
    ({"lora": {}}, False),
    ({"training": {"seed": 1}}, False),
    ({"training": {"learningRate": 0.1}}, False),
    ({"training": {"betas": [0.9, 0.95]}}, False),
    ({"data": {"maxLength": 10}}, False),
    ({"data": {"eval": "e.jsonl"}}, False),
    ({"model": {"chatTemplate": "c.jinja"}}, False),
]
