"""Cases for `spec.data`, in the form of `tests/spec_cases.py`."""

INVALID = [
    ({"data": {"columns": {"text": "t", "messages": "m"}}}, "set either messages"),
    ({"data": {"columns": {"text": "t", "completion": "c"}}}, "both prompt and completion"),
    ({"data": {"columns": {"system": "s"}}}, "set either messages"),
    ({"data": {"columns": {"messages": "m", "input": "i"}}}, "need prompt and completion"),
    ({"data": {"columns": {"text": "t", "history": "h"}}}, "need prompt and completion"),
    ({"data": {"columns": {"text": "t", "system": "s"}}}, "no system message"),
    ({"data": {"split": "train[25%]"}}, "spec.data.split"),
    ({"data": {"split": "train[:101%]"}}, "spec.data.split"),
    ({"data": {"evalSplit": "test"}}, "need eval"),
    ({"data": {"evalSubset": "main"}}, "need eval"),
    ({"data": {"eval": "e.jsonl", "evalFraction": 0.1}}, "not both"),
    ({"data": {"promptMarker": "Q:"}}, "needs responseMarker"),
    ({"data": {"responseMarker": "A:", "trainOn": "all"}}, "no effect"),
    ({"data": {"longRows": "cut"}}, "truncate"),
]

VALID = [
    {"data": {"columns": {"text": "body"}, "responseMarker": "A:", "promptMarker": "Q:", "textRows": "file"}},
    {"data": {"columns": {"prompt": "q", "completion": "a", "system": "s", "input": "i", "history": "h"}}},
    {"data": {"split": "train[:25%]", "evalFraction": 0.05, "longRows": "drop", "mergeSystem": True}},
    {"data": {"split": "train_sft[10:-10] + test[-2.5%:]", "eval": "hf://o/n@v1", "evalSplit": "test"}},
]

EDITS = [
    ({"data": {"longRows": "truncate", "textRows": "line", "quotedCells": True}}, True),
    ({"data": {"split": "train[:25%]"}}, False),
    ({"data": {"subset": "main"}}, False),
    ({"data": {"evalFraction": 0.1}}, False),
    ({"data": {"longRows": "drop"}}, False),
    ({"data": {"responseMarker": "A:"}}, False),
]
