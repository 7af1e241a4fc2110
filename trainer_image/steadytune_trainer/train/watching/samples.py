"""Answers `evaluation.samplePrompts`. It always takes the likeliest token, so it draws no random number."""

from functools import cached_property

import torch

from steadytune.store.record import RunRecord
from steadytune_trainer.data.chat.turn_ends import TurnEnds
from steadytune_trainer.model.base.tokenizer import JobTokenizer
from steadytune_trainer.model.forward import inputs_of
from steadytune_trainer.model.sharded import ShardedModel
from steadytune_trainer.runtime.context import Context


class Sampler:
    def __init__(
        self, context: Context, model: ShardedModel, record: RunRecord, tokenizer: JobTokenizer
    ) -> None:
        self._model, self._record, self._group, self._link = model, record, context.group, context.link
        self._tokenizer, self._settings = tokenizer, record.spec.evaluation

    @cached_property
    def _ends(self) -> TurnEnds:
        """Only the leader's, and only now, so that no restart waits for it."""
        return TurnEnds(self._record, self._tokenizer.loaded, self._tokenizer.stop_tokens)

    def answer(self) -> list[dict[str, str]] | None:
        """Collective, right after an evaluation. None if a stop came meanwhile."""
        found = []
        for prompt in self._settings.sample_prompts or []:
            if (response := self._respond(prompt)) is None:
                return None
            found.append({"prompt": prompt, "response": response})
        return found

    @torch.no_grad()
    def _respond(self, prompt: str) -> str | None:
        """Without a cache of keys and values, which every layout and architecture would need its own of."""
        group, module, response = self._group, self._model.module, ""
        longest = getattr(module.config.get_text_config(), "max_position_embeddings", None)
        tokens: list[int] = group.from_leader(lambda: self._ends.prompt_tokens(prompt))
        first, ends = len(tokens), self._ends.stops() if group.is_leader else []
        while len(tokens) - first < self._settings.sample_tokens and len(tokens) != longest:
            logits = module(**inputs_of(module, [tokens[-(longest or 0) :]], "packed", group.device)).logits
            tokens.append(group.broadcast(int(logits[0, -1].argmax())))
            response = str(self._tokenizer.loaded.decode(tokens[first:])) if group.is_leader else ""
            end = next((each for each in ends if response.endswith(each)), "")
            response = response.removesuffix(end)
            ended, stop = group.sum(bool(end), self._link.stop.requested)
            if ended or stop:
                self._model.reshard()
                return None if stop else response
        self._model.reshard()
        return response
