"""How a response ends, so that it is trained up to the token at which generation stops."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from transformers import PreTrainedTokenizerBase

from steadytune_trainer.data.chat import probes
from steadytune_trainer.data.chat.probes import RenderProbe, shared_length


@dataclass(frozen=True)
class Ending:
    closing: str
    """All that follows a response's text, through `stop`."""
    stop: str
    """The token at which generation stops, or the text if the tokenizer has no token for it."""
    trailer: str = ""
    """What the template prints after that."""
    is_missing: bool = False
    """Whether the template prints only the `trailer` after a last response, as GLM's does."""

    def cut(self, response: str) -> tuple[str, str]:
        """Splits the rendering of a last response into what the model writes, and the rest."""
        if self.is_missing:
            return response.removesuffix(self.trailer) + self.closing, ""
        if response.endswith(self.stop + self.trailer):
            return response.removesuffix(self.trailer), self.trailer
        written = response.rstrip()
        return written, response[len(written) :]


@dataclass(frozen=True)
class Endings:
    of_answer: Ending
    of_earlier_answer: str | None
    """The closing of an answer that more turns follow, if generation stops at that too."""
    of_call: Ending
    of_earlier_call: str | None
    """The stop of a call that its result follows, if the template prints one there."""

    @classmethod
    def learn(
        cls, probe: RenderProbe, tokenizer: PreTrainedTokenizerBase, stop_tokens: Collection[int]
    ) -> Self:
        """`stop_tokens` are those of the model's generation settings."""
        last = probe(probes.QUESTION, probes.ANSWER).partition(probes.ANSWERED)[2]
        history = probe(probes.QUESTION, probes.ANSWER, probes.NEXT_QUESTION, prompt=True)
        earlier = _between(history, probes.ANSWERED, probes.ASKED_AGAIN)
        reasoned = _between(probe(probes.QUESTION, probes.REASONED_ANSWER), probes.THOUGHT, probes.ANSWERED)
        finder = _StopFinder(tokenizer, {*stop_tokens, tokenizer.eos_token_id}, reasoned)
        answer = finder.of_answer(last, earlier)

        call = probe(probes.QUESTION, probes.CALL).partition(probes.ARGUMENT)[2]
        history = probe(probes.QUESTION, probes.CALL, probes.RESULT, prompt=True)
        earlier_call = _between(history, probes.ARGUMENT, probes.RETURNED)
        of_call = finder.of_call(call, earlier_call, answer)
        in_answers = finder.first(earlier, known_only=True)
        in_calls = of_call if of_call.stop in earlier_call else finder.first(earlier_call, known_only=True)
        return cls(
            answer, in_answers.closing if in_answers else None, of_call, in_calls.stop if in_calls else None
        )

    @cached_property
    def after_text(self) -> re.Pattern[str]:
        """Matches what ends an answer in the middle of a conversation, if generation stops there."""
        closings = filter(None, (self.of_answer.closing, self.of_earlier_answer))
        return re.compile(rf"\s*(?:{'|'.join(re.escape(each.strip()) for each in closings) or '(?!)'})")


class _StopFinder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stops: Collection[int | None], reasoned: str
    ) -> None:
        """`reasoned` is what lies between reasoning and answer. A token of it cannot end a response."""
        self._tokenizer, self._stops = tokenizer, stops
        self._candidates = tokenizer.added_tokens_decoder.keys() - set(self._tokens(reasoned)[0])

    def of_answer(self, last: str, earlier: str) -> Ending:
        """`last` follows an answer at the end of a conversation, and `earlier` one before a question."""
        if not last.strip():
            eos = self._tokenizer.eos_token or ""
            following = self.first(earlier) or Ending(eos, eos)
            return Ending(following.closing, following.stop, last, is_missing=True)
        ids, ends = self._tokens(last)
        count = shared_length(ids, self._tokens(earlier)[0])
        # What only the last turn has, such as an EOS after the whole conversation, is the second choice.
        found = self.first(last[: ends[count - 1]]) if count else None
        line = last[: shared_length(last, earlier)].strip().partition("\n")[0]
        if not found and count and line:  # The end is ordinary text to this tokenizer.
            found = Ending(last[: last.index(line) + len(line)], line)
        found = found or self.first(last) or Ending(last.rstrip(), last.strip())
        return Ending(found.closing, found.stop, last[len(found.closing) :])

    def of_call(self, last: str, earlier: str, answer: Ending) -> Ending:
        """Both begin within the arguments, so only `stop` and `trailer` tell anything of other calls."""
        if answer.is_missing:
            written = last.removesuffix(answer.trailer)
            following = self.first(earlier.removeprefix(written)) or answer
            return Ending(following.closing, following.stop, answer.trailer, is_missing=True)
        if last.endswith(answer.stop + answer.trailer):
            return answer
        ids, ends = self._tokens(last.rstrip())
        if found := self.first(last, known_only=True):
            return Ending(found.closing, found.stop, last[len(found.closing) :])
        if ids and ids[-1] in self._candidates:
            return Ending(last.rstrip(), str(self._tokenizer.decode(ids[-1:])), last[ends[-1] :])
        return answer

    def first(self, text: str, *, known_only: bool = False) -> Ending | None:
        """The first token at which the model stops, or else the first that it could be told to stop at."""
        tokens = list(zip(*self._tokens(text), strict=True))
        for wanted in [self._stops] if known_only else [self._stops, self._candidates]:
            for token, end in tokens:
                if token in wanted:
                    return Ending(text[:end].rstrip() or text[:end], str(self._tokenizer.decode([token])))
        return None

    def _tokens(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and where in the text each ends."""
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        return encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]


def _between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]
