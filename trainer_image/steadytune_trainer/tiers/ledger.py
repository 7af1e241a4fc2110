"""Which snapshots the tiers need, and so whether there is a slot for another. Pure.

A restart needs one step of which every shard is intact somewhere. So a slot is reused only when no tier
needs it. Every rank has a ledger, and they all agree, because they learn only from what all ranks share.
"""

from dataclasses import dataclass
from typing import NamedTuple

from steadytune.status.snapshots import SnapshotId
from steadytune_trainer.tiers.messages import Budget
from steadytune_trainer.tiers.plan import Tiers


class RankFlags(NamedTuple):
    """One rank's flags, or their sum over all ranks."""

    taking: float = 0
    missed: float = 0
    """The last snapshot is not in its slot."""
    sending: float = 0
    unsent: float = 0
    """The last send failed."""
    writing: float = 0
    written: float = 0
    stuck: float = 0
    """The write has been given up, and has still not returned."""
    short: float = 0
    """There was no memory for a slot that the plan has."""
    not_finite: float = 0
    """The last snapshot was missed because the state is not finite."""


@dataclass
class Ledger:
    tiers: Tiers
    attempt: int
    whole: SnapshotId | None = None
    """The newest that every rank has."""
    replicated: SnapshotId | None = None
    """The newest that is also on the peers. After a lost node, the survivors need their own shards of it."""
    writing: SnapshotId | None = None
    taking: SnapshotId | None = None
    sending: SnapshotId | None = None
    must_save: SnapshotId | None = None
    """One that must become a checkpoint. It keeps its slot until then, and no later one overtakes it."""
    _offered_step: int = -1

    def __post_init__(self) -> None:
        # An earlier attempt may have been sending `whole`. No send will now free a slot.
        if not self.has_room and self.replicated:
            self.whole = self.replicated

    @property
    def saving(self) -> SnapshotId | None:
        """The newest that is on its way to the volume."""
        return self.must_save or self.writing

    @property
    def needed(self) -> set[SnapshotId]:
        """In a rank's own slots."""
        return set(filter(None, [self.whole, self.replicated, self.writing, self.must_save, self.sending]))

    @property
    def needed_replicas(self) -> set[SnapshotId]:
        return set(filter(None, [self.replicated, self.saving if self.tiers.replica_slots > 2 else None]))

    @property
    def budget(self) -> Budget:
        return Budget(
            slots=self.tiers.slots,
            keep=list(self.needed),
            replica_slots=self.tiers.replica_slots,
            keep_replicas=list(self.needed_replicas),
        )

    @property
    def has_room(self) -> bool:
        return self.taking is None and len(self.needed) < self.tiers.slots

    def make_room(self) -> None:
        """For a save or a stop, which cannot be put off. A crash during the copy then costs more steps."""
        assert (self.taking, self.sending) == (None, None)
        if not self.has_room:
            self.whole = self.replicated
        if not self.has_room:
            self.whole = self.replicated = None

    def take(self, step: int, save: bool, must_keep: bool = False) -> SnapshotId:
        assert self.has_room
        assert not (save and self.writing)
        assert not ((save or must_keep) and self.must_save)
        self.taking = SnapshotId(attempt=self.attempt, step=step)
        self.writing = self.taking if save else self.writing
        self.must_save = self.taking if must_keep else self.must_save
        return self.taking

    def send(self) -> SnapshotId | None:
        """The snapshot to begin sending now, if any. One goes at a time, and each is tried once."""
        if self.sending or not self.tiers.replicas:
            return None
        for each in [self.saving if self.tiers.replica_slots > 2 else None, self.taking, self.whole]:
            if each and each.attempt == self.attempt and each.step > self._offered_step:
                self.sending, self._offered_step = each, each.step
                break
        return self.sending

    def learn(self, news: RankFlags) -> None:
        ended = (self.taking and not news.taking) or (self.sending and not news.sending)
        if news.short and ended:
            self.tiers = self.tiers.smaller()
        if self.taking and not news.taking:
            if news.missed and self.must_save == self.taking:
                self.must_save = None
            self.whole, self.taking = self.whole if news.missed else self.taking, None
        if self.sending and not news.sending:
            self.replicated, self.sending = self.replicated if news.unsent else self.sending, None
        if not news.writing:
            if news.written and self.must_save == self.writing:
                self.must_save = None
            self.writing = None
        if not self.tiers.keeps:
            self.whole = None
        # After a shortage that has dropped the tier. Until a first step, it may be all that a new node has.
        if not self.tiers.replicas and (self.whole is None or self.whole.attempt == self.attempt):
            self.replicated = None
