"""The `spec` of a FineTuneJob. The CRD and the field reference are generated from these models.

A rule that spans fields is written twice, side by side: in CEL for the API server, and in Python
for local runs. The cluster tests hold both to one table of cases.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from steadytune.records import Record
from steadytune.units import DURATION_PATTERN, seconds

GROUP = "steadytune.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "FineTuneJob"
PLURAL = "finetunejobs"
RETRY_ANNOTATION = f"{GROUP}/retry"

ALL_LINEAR = "all-linear"
GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _longer_than_zero(duration: str) -> str:
    _require(seconds(duration) > 0, "must be longer than zero")
    return duration


Duration = Annotated[str, Field(pattern=DURATION_PATTERN, max_length=48), AfterValidator(_longer_than_zero)]
Text = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Section(Record):
    """Part of the spec. A misspelt field or a value of the wrong type is an error, as in the cluster."""

    model_config = ConfigDict(extra="forbid", strict=True, validate_by_name=False)

    cel: ClassVar[dict[str, str]] = {}
    """CEL rule to message."""


class Model(Section):
    """The base model."""

    name: Text
    """A Hugging Face hub id, or a folder with `config.json`, safetensors weights and a tokenizer."""
    revision: Text = "main"
    """Branch, tag or commit of a hub model. It is pinned to a commit at the first start."""
    chat_template: Text | None = None
    """A Jinja file to use in place of the tokenizer's chat template."""


class Lora(Section):
    """Train a LoRA adapter. Leave this out to train all weights."""

    rank: Count = 16
    """Rank of each update."""
    alpha: Annotated[float, Field(gt=0)] | None = None
    """Updates are scaled by alpha / rank. Default: twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input."""
    targets: Annotated[list[Text], Field(min_length=1, max_length=256)] = [ALL_LINEAR]
    """Endings of the names of the layers to adapt. `all-linear` is every linear layer but the head."""

    _ALONE: ClassVar = f"{ALL_LINEAR} cannot be combined with other targets; list it alone or remove it"
    cel: ClassVar = {f"size(self.targets) == 1 || !('{ALL_LINEAR}' in self.targets)": _ALONE}

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(len(self.targets) == 1 or ALL_LINEAR not in self.targets, self._ALONE)
        return self

    @property
    def alpha_or_default(self) -> float:
        return self.alpha or 2.0 * self.rank


class Columns(Section):
    """Which fields of a row to read. Default: detected from the first row."""

    messages: Text | None = None
    """The field that holds a list of `{role, content}` turns."""
    prompt: Text | None = None
    """The field that holds the prompt."""
    completion: Text | None = None
    """The field that holds the response."""

    _SHAPE: ClassVar = "set either messages, or both prompt and completion"
    cel: ClassVar = {
        "has(self.prompt) == has(self.completion) && has(self.messages) != has(self.prompt)": _SHAPE
    }

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(bool(self.prompt) == bool(self.completion) != bool(self.messages), self._SHAPE)
        return self


class Data(Section):
    """What to train on."""

    train: Text
    """A JSON or JSONL file."""
    eval: Text | None = None
    """A file of the same shape to measure the loss on. It is never trained on."""
    columns: Columns | None = None
    train_on: Literal["responses", "all"] = "responses"
    """Which tokens count in the loss."""
    max_length: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    """Tokens per example; longer ones are cut. Default: 2048, or the model's limit if that is lower."""
    shuffle: bool = True
    """Use a new order of examples in each epoch."""


class Training(Section):
    """The optimizer (AdamW), its schedule and the run's length."""

    epochs: Count | None = None
    """Passes over the data. Default: 1. It can be raised later, also after success."""
    max_steps: Count | None = None
    """Optimizer steps, in place of `epochs`. It can be raised later, also after success."""
    batch_size: Count = 32
    """Examples per optimizer step, over all ranks. An epoch's last step may be short."""
    micro_batch_tokens: Count = 4096
    """Tokens per forward pass on one rank. Lower it to save memory; it never changes what a step means."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """Peak learning rate. Default: 2e-4 with `lora`, else 2e-5."""
    schedule: Literal["cosine", "constant", "linear"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup_steps: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Steps over which the learning rate rises from zero."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Decoupled weight decay. Biases and norm weights are exempt."""
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = [
        0.9,
        0.999,
    ]
    """Decay rates of the two moments."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm. 0: no clipping."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Type to compute in; `auto` is bf16 on GPUs that have it, else fp32. Trained weights stay fp32."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    deterministic: bool = False
    """Use only deterministic GPU kernels, for bit-identical results. CPU runs always are."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 42
    """Seeds the order of examples, LoRA's first weights and dropout."""

    _LENGTH: ClassVar = "set epochs or maxSteps, not both"
    cel: ClassVar = {"!(has(self.epochs) && has(self.maxSteps))": _LENGTH}

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(not (self.epochs and self.max_steps), self._LENGTH)
        return self


class Evaluation(Section):
    """When to measure the loss on `data.eval`."""

    every_steps: Count | None = None
    """Evaluate every so many steps. Default: at each epoch's end. The last step always is."""


class Checkpoint(Section):
    """When to save and what to keep. With no interval, one is chosen from the measured cost of a save."""

    enabled: bool = True
    """With `false` nothing is saved, and any restart begins at step 0."""
    every_steps: Count | None = None
    """Save every so many steps. Such a save is never skipped: training waits for the one before."""
    every: Duration | None = None
    """Save at this interval, such as `10m`. A save is put off while the one before is being written."""
    keep_last: Count = 3
    """How many of the newest checkpoints to keep."""
    keep_every_steps: Count | None = None
    """Also save, and keep for good, each step that is a multiple of this."""

    _INTERVAL: ClassVar = "set everySteps or every, not both"
    cel: ClassVar = {"!(has(self.everySteps) && has(self.every))": _INTERVAL}

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(not (self.every_steps and self.every), self._INTERVAL)
        return self


class Export(Section):
    """The Hugging Face model or adapter that is written to `model/` at the end."""

    enabled: bool = True
    """Whether to write it."""


class Storage(Section):
    """The volume. Required in a cluster; a local run uses `--output` instead."""

    claim_name: Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
    """A PersistentVolumeClaim in the job's namespace. Several nodes need ReadWriteMany."""
    path: Text | None = None
    """The run folder, from the volume's root. Default: `runs/<namespace>/<name>`."""

    _INSIDE: ClassVar = "path must be relative to the volume's root, with no '..' in it"
    cel: ClassVar = {r"!has(self.path) || !self.path.matches('^/|(^|/)[.][.](/|$)')": _INSIDE}

    @model_validator(mode="after")
    def _check(self) -> Self:
        path = self.path or ""
        _require(not path.startswith("/") and ".." not in path.split("/"), self._INSIDE)
        return self


class Resources(Section):
    """The trainer container's resources, as in a Pod."""

    requests: dict[str, Any] | None = None
    """What to reserve. A CPU amount also sets the workers' thread count."""
    limits: dict[str, Any] | None = None
    """What not to exceed. GPUs go here."""
    claims: list[dict[str, Any]] | None = None
    """Dynamically allocated devices. With these, set `processesPerNode` too."""

    @property
    def gpu_amounts(self) -> list[str]:
        return [str(amount) for name, amount in (self.limits or {}).items() if name in GPU_RESOURCES]

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(all(map(str.isdecimal, self.gpu_amounts)), "limits must ask for a whole number of GPUs")
        return self


class PodTemplate(Section):
    """Merged into every pod, lists by name. Our container is `trainer`."""

    metadata: dict[str, Any] | None = None
    """Labels and annotations."""
    spec: dict[str, Any] | None = None
    """Any part of a Pod's spec."""


class Recovery(Section):
    """How long to wait, and when to give up."""

    max_restarts: Annotated[int, Field(ge=0, lt=2**31)] = 5
    """Crashes and hangs to survive in a row. A new checkpoint resets the count."""
    hang_timeout: Duration = "5m"
    """How long all ranks, or one write, may make no progress."""
    node_lost_timeout: Duration = "30s"
    """How long an agent may stay silent before its pod is replaced."""
    stop_timeout: Duration = "5m"
    """How long a warned stop may take. It is also the pods' grace period."""


class JobSpec(Section):
    """What to fine-tune, on what, and where."""

    model: Model
    lora: Lora | None = None
    data: Data
    training: Training = Field(default_factory=Training)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    export: Export = Field(default_factory=Export)
    storage: Storage | None = None
    nodes: Annotated[int, Field(ge=1, le=1024)] = 1
    """Pods in a cluster; agent processes in a local run."""
    processes_per_node: Annotated[int, Field(ge=1, le=128)] | None = None
    """Workers on each node. Default: the GPUs in `resources`, else 1."""
    resources: Resources | None = None
    image: Annotated[str, Field(max_length=1024)] = ""
    """The trainer image. Default: the operator's choice at the job's first start."""
    pod_template: PodTemplate | None = None
    recovery: Recovery = Field(default_factory=Recovery)
    suspend: bool = False
    """Save, stop and free the pods. Set it back to continue."""

    _NOTHING: ClassVar = "evaluation.everySteps needs data.eval; name a file there or remove the field"
    cel: ClassVar = {"!has(self.evaluation.everySteps) || has(self.data.eval)": _NOTHING}

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(self.data.eval or not self.evaluation.every_steps, self._NOTHING)
        return self

    @property
    def gpus_per_node(self) -> int:
        return sum(map(int, self.resources.gpu_amounts)) if self.resources else 0

    @property
    def workers_per_node(self) -> int:
        return self.processes_per_node or self.gpus_per_node or 1

    @property
    def peak_learning_rate(self) -> float:
        return self.training.learning_rate or (2e-4 if self.lora else 2e-5)
