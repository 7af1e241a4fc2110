"""What every stage of an attempt has at hand."""

from dataclasses import dataclass

from steadytune.spec import JobSpec
from steadytune.store.attempts import Claim
from steadytune_trainer.runtime.group import Group
from steadytune_trainer.runtime.link import Link
from steadytune_trainer.runtime.wire import Assignment


@dataclass(frozen=True)
class Context:
    assignment: Assignment
    group: Group
    link: Link

    @property
    def spec(self) -> JobSpec:
        return self.assignment.launch.spec

    @property
    def claim(self) -> Claim:
        return self.assignment.claim
