"""A script's state while it trains, in the form that the checkpointer saves."""

from collections.abc import Mapping

import torch

from steadytune.records import digest
from steadytune_trainer.runtime.group import Ranks
from steadytune_trainer.runtime.slices import local
from steadytune_trainer.script.state.capture import DOCUMENT, Capture, as_stored
from steadytune_trainer.script.state.objects import Stateful
from steadytune_trainer.script.state.sharing import Form, Sharing, checksum, own_name, share
from steadytune_trainer.script.state.values import Unstorable

LEAST_DOCUMENT_BYTES = 256 << 10


class CannotStore(Exception):
    """Raised on all ranks alike. The message names the value."""


class LiveState:
    def __init__(self, objects: Mapping[str, Stateful], group: Ranks) -> None:
        """All ranks must call it, before any step and before anything is restored."""
        self.objects, self._group = objects, group
        self.tensors: dict[str, torch.Tensor] = {}
        """By their names in a checkpoint. Those that this rank lacks are on the meta device."""
        self.at_start: dict[str, str] = {}
        self._forms: dict[str, Form] = {}
        self._sharing = Sharing()
        self._document = torch.zeros(0, dtype=torch.uint8, device="cpu")
        self.before_training = self._capture(before_training=True).tensors

    def saved_by(self, rank: int) -> set[str]:
        return self._sharing.saved_by[rank]

    @property
    def own_bytes(self) -> int:
        return sum(local(self.tensors[name]).nbytes for name in self.saved_by(self._group.rank))

    def refresh(self) -> bool:
        """All ranks must call it. Returns whether the checkpoint's tensors or their owners have changed."""
        capture, group = self._capture(), self._group
        own = {name: as_stored(each, name in capture.weights) for name, each in capture.tensors.items()}
        own[own_name(group.rank, DOCUMENT)] = self._padded(capture.document)
        forms = {name: Form.of(each) for name, each in own.items()}
        is_changed = group.any(forms != self._forms) or not self._twins_agree(own)
        if is_changed:
            table = {name: (forms[name], checksum(each)) for name, each in own.items()}
            self._forms, self._sharing = forms, share(group.gather(table))
            self.tensors.clear()
            for name, (dtype, shape) in self._sharing.outlines.items():
                self.tensors[name] = torch.empty(shape, dtype=dtype, device="meta")
        for name, tensor in own.items():
            if name in self.tensors:
                self.tensors[name] = tensor
            else:
                self.tensors[own_name(group.rank, name)] = local(tensor)
        return is_changed

    def _capture(self, before_training: bool = False) -> Capture:
        capture, problem = None, None
        try:
            capture = Capture(self.objects, self.at_start, before_training=before_training)
        except Unstorable as error:
            problem = str(error)
        if self._group.any(problem is not None):
            raise CannotStore(next(filter(None, self._group.gather(problem))))
        assert capture
        return capture

    def _padded(self, document: bytes) -> torch.Tensor:
        """It grows by doubling, as each new size takes new slots."""
        if len(document) > len(self._document):
            size = max(LEAST_DOCUMENT_BYTES, 1 << (len(document) * 5 // 4).bit_length())
            self._document = torch.zeros(size, dtype=torch.uint8, device="cpu")
        self._document.numpy().data[: len(document)] = document
        return self._document

    def _twins_agree(self, own: Mapping[str, torch.Tensor]) -> bool:
        """Ranks that began alike may drift apart. Then each must save its own."""
        twins = self._sharing.twins
        mine = {
            ranks: digest([checksum(own[name]) for name in names])
            for ranks, names in twins.items()
            if self._group.rank in ranks
        }
        found = self._group.gather(mine) if twins else []
        return all(len({found[rank][ranks] for rank in ranks}) == 1 for ranks in twins)
