"""What every job has, whether it runs the bundled trainer or a script."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from steadytune.spec.cluster import S3, PodTemplate, Recovery, Resources, Scheduling, Storage
from steadytune.spec.saving import Checkpointing
from steadytune.spec.section import Count, Section, require
from steadytune.spec.tracking import Tracking


class CommonSpec(Section):
    checkpoint: Checkpointing = Field(default_factory=Checkpointing)
    tracking: Tracking = Field(default_factory=Tracking)
    storage: Storage | None = None
    s3: S3 | None = None
    nodes: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of pods that train. A local run starts one agent process for each."""
    min_nodes: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Train on as few as this many pods while the cluster has no room for more. Default: `nodes`."""
    spare_nodes: Annotated[int, Field(ge=0, le=1024)] = 0
    """Further pods that stand by, to take the place of one that is lost."""
    processes_per_node: Annotated[int, Field(ge=1, le=128)] | None = None
    """Workers on each node. Default: the GPUs in `resources`, else 1."""
    resources: Resources | None = None
    image: Annotated[str, Field(max_length=1024)] = ""
    """The trainer image. Default: the operator's choice at the job's first start."""
    pod_template: PodTemplate | None = None
    scheduling: Scheduling | None = None
    recovery: Recovery = Field(default_factory=Recovery)
    suspend: bool = False
    """Save, stop and free the pods. Set it to `false` to continue."""
    active_deadline_seconds: Count | None = None
    """Save and fail after this many seconds on nodes. Time spent queued or suspended does not count."""
    ttl_seconds_after_finished: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """Delete the job and its pods this many seconds after it succeeds or fails. Its files stay."""

    _TOO_MANY: ClassVar = "minNodes is above nodes; lower it or raise nodes"
    cel: ClassVar = {"!has(self.minNodes) || self.minNodes <= self.nodes": _TOO_MANY}

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        require(self.least_nodes <= self.nodes, self._TOO_MANY)
        return self

    @property
    def ranks(self) -> int:
        return self.nodes * self.workers_per_node

    @property
    def least_nodes(self) -> int:
        return self.min_nodes or self.nodes

    @property
    def most_pods(self) -> int:
        return self.nodes + self.spare_nodes

    @property
    def is_elastic(self) -> bool:
        """Whether a pod may get another place than it was made for."""
        return self.least_nodes < self.most_pods

    @property
    def sizes(self) -> list[int]:
        """The numbers of nodes that it can run on."""
        return list(range(self.least_nodes, self.nodes + 1))

    def on(self, nodes: int) -> Self:
        """The spec of an attempt with so many nodes."""
        return self.model_copy(update={"nodes": nodes, "min_nodes": None, "spare_nodes": 0})

    @property
    def keep_best(self) -> int:
        return 0

    @property
    def gpus_per_node(self) -> int:
        return sum(map(int, self.resources.gpu_amounts)) if self.resources else 0

    @property
    def workers_per_node(self) -> int:
        return self.processes_per_node or self.gpus_per_node or 1
