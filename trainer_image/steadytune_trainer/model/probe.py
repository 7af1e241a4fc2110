"""Tries each shortcut on the real model before step 1, and takes only those that change no result."""

import torch
from transformers import PreTrainedModel

from steadytune.store.record import Rows, Shortcuts
from steadytune_trainer.model.forward import inputs_of
from steadytune_trainer.model.kernels import attention, lm_head
from steadytune_trainer.model.sharded import ShardedModel
from steadytune_trainer.runtime.group import Group

PROBE_TOKENS = 8


class Probe:
    """Every method is collective."""

    def __init__(self, model: ShardedModel, longest_example: int, group: Group) -> None:
        self._model, self._longest, self._group = model, longest_example, group
        self._module = model.module.eval()
        self._config = model.module.config.get_text_config()
        generator = torch.Generator().manual_seed(0)
        self._one, self._other, self._probe = torch.randint(
            self._config.vocab_size, (3, PROBE_TOKENS), generator=generator
        ).tolist()
        self._alone = self._run("padded", self._probe)[0]

    def rows(self) -> Rows:
        """Packs only if it sees that one example in a row cannot affect the next."""
        if _depends_on_longest_row(self._module, self._longest):
            return "single"
        return "packed" if self._packs()[0] else "padded"

    def shortcuts(self, rows: Rows) -> Shortcuts:
        return Shortcuts(
            chunked_loss=bool(lm_head.plain_head(self._module)) and self._head_is_all_there_is(),
            attention_per_example=rows == "packed"
            and attention.is_supported(self._module)
            and self._attends_per_example(),
        )

    @torch.no_grad()
    def _run(self, rows: Rows, *sequences: list[int]) -> tuple[torch.Tensor, attention.Spans | None]:
        inputs = inputs_of(self._module, list(sequences), rows, self._group.device)
        logits = self._module(**inputs).logits[0, -PROBE_TOKENS:].float()
        self._model.reshard()
        return logits, inputs.get("spans")

    def _packs(self) -> tuple[bool, attention.Spans | None]:
        after_one, spans = self._run("packed", self._one, self._probe)
        after_other, _ = self._run("packed", self._other, self._probe)
        scale = self._alone.abs().max()
        # Rows of one shape take the same kernels, so any leak shows. Another shape brings its own rounding.
        leaks = (after_one - after_other).abs().max() > 1e-5 * scale
        rounding = 1e-3 if self._model.precision == "fp32" else 0.1
        misplaced = (after_one - self._alone).abs().max() > rounding * scale
        return not self._group.any(bool(leaks or misplaced)), spans

    def _attends_per_example(self) -> bool:
        attention.switch(self._module, on=True)
        packs, spans = self._packs()
        attention.switch(self._module, on=False)
        # The probe is too short to feel a window, so the layers must have named the one that is configured.
        limits = (getattr(self._config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        named = spans.windows if spans else set()
        return packs and bool(named) and set(filter(None, limits)) <= named

    @torch.no_grad()
    def _head_is_all_there_is(self) -> bool:
        """Some models scale their logits, or have code of their own after the head."""
        module, layer = self._module, lm_head.plain_head(self._module)
        assert layer
        ours: list[torch.Tensor] = []

        def beside(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
            ours.append(lm_head.logits_of(inputs[0], layer, lm_head.cap_of(module)))

        with layer.register_forward_pre_hook(beside):
            theirs, _ = self._run("padded", self._probe)
        same = len(ours) == 1 and torch.equal(ours[0].float(), theirs[None])
        return not self._group.any(not same)


def _depends_on_longest_row(model: PreTrainedModel, longest: int) -> bool:
    """LongRoPE switches its frequencies for a whole forward pass once any position passes a threshold."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and longest > rope.get("original_max_position_embeddings", 0)
