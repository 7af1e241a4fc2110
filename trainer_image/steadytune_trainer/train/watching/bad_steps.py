"""What the loop does about a step that is not finite, whose loss spikes, or whose gradient is zero."""

from typing import Any

from steadytune.events import EventType
from steadytune.status.job import Trouble
from steadytune.store.manifest import Alarm, Health
from steadytune.text import counted
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.data.tokens.arrow_file import Tokens
from steadytune_trainer.runtime.context import Context
from steadytune_trainer.train.watching import health

NAMED_ROWS, RECORDED_ROWS = 6, 1024
_EVENTS = {Trouble.LOSS_SPIKE: EventType.LOSS_SPIKE, Trouble.ZERO_GRADIENT: EventType.ZERO_GRADIENT}


class BadSteps:
    def __init__(self, context: Context, state: Health, tokens: Tokens, batches: Batches) -> None:
        """All ranks must call it. Only the leader tells what it finds."""
        self.state, self._spec, self.tokens, self._batches = state, context.spec, tokens, batches
        self._link = context.link if context.group.is_leader else None
        self._logged = set(context.group.broadcast(context.assignment.history.skipped))
        """They may lie beyond the step that `state` is of."""
        self._named = set(context.spec.training.skip_steps or [])

    def is_left_out(self, step: int) -> bool:
        """By the spec, or by an earlier attempt. On a GPU, a second try might come out otherwise."""
        return step in self._logged or step in self._named

    def skip(self, step: int) -> None:
        allowed, skipped = self._spec.training.skip_bad_steps, self.state.skipped
        rows, facts = self._rows(step)
        if step in self._named:
            if self._link and step not in self._logged:
                message = f"Step {step} is skipped, as spec.training.skipSteps asks. It has {rows}."
                self._link.event(EventType.SKIPPED, message, **facts)
            return
        if step not in self._logged:
            if len(skipped) >= allowed:
                other = "spec.training.precision bf16 or " * (self._spec.training.precision == "fp16")
                raise FloatingPointError(
                    f"the loss or its gradient is not finite in step {step}, on {rows}. To leave that step "
                    f"out and go on, set spec.training.skipBadSteps to {len(skipped) + 1} or more. If many "
                    f"steps are so, start from a checkpoint with {other}a lower spec.training.learningRate."
                )
            if self._link:
                count = f"{len(skipped) + 1} of the {allowed} that spec.training.skipBadSteps allows"
                message = f"Step {step} is not finite, and is skipped: {count}. It has {rows}."
                self._link.event(EventType.SKIPPED, message, **facts)
        skipped.append(step)

    def observe(self, step: int, loss: float, gradient_norm: float) -> None:
        begun = health.observe(self.state, step, loss, gradient_norm)
        if not (link := self._link):
            return
        for alarm in begun:
            link.event(_EVENTS[alarm.kind], self._describe(alarm), **self._rows(step)[1])
        for kind in _EVENTS:
            lasting = health.current(self.state, kind, step)
            if not (lasting and kind in link.heartbeat.troubles):
                link.set_trouble(kind, self._describe(lasting) if lasting else None)

    def _describe(self, alarm: Alarm) -> str:
        what = f"The gradient of step {alarm.step} is zero, so it teaches nothing."
        if alarm.kind is Trouble.LOSS_SPIKE:
            what = f"The loss rose from about {alarm.usual:.3g} to {alarm.loss:.3g} in step {alarm.step}."
        back = (
            " Any checkpoint from just before it is kept, for spec.startFrom." * self._spec.checkpoint.enabled
        )
        return f"{what} That step has {self.describe_rows(alarm.step)}.{back}"

    def describe_rows(self, step: int) -> str:
        return self._rows(step)[0]

    def _rows(self, step: int) -> tuple[str, dict[str, Any]]:
        """In words, and as an event's details."""
        examples = sorted(self._batches.examples(step).tolist())
        places = list(dict.fromkeys(map(self.tokens.origin, examples[:RECORDED_ROWS])))
        named = "; ".join(", ".join(filter(None, each)) for each in places[:NAMED_ROWS])
        more = f"; and {counted(len(examples) - NAMED_ROWS, 'more row')}" * (len(places) > NAMED_ROWS)
        return named + more, {"step": step, "rows": [{"file": file, "row": row} for file, row in places]}
