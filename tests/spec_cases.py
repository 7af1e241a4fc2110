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
    ({"lora": {}}, False),
    ({"training": {"seed": 1}}, False),
    ({"training": {"learningRate": 0.1}}, False),
    ({"training": {"betas": [0.9, 0.95]}}, False),
    ({"data": {"maxLength": 10}}, False),
    ({"data": {"eval": "e.jsonl"}}, False),
    ({"model": {"chatTemplate": "c.jinja"}}, False),
]
