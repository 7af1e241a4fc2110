"""The first stage of an attempt: it resolves the job's inputs, and opens its tokens on every rank."""

from dataclasses import dataclass
from functools import partial

from steadytune.protocol import WorkerPhase
from steadytune.store.contents import TokenizedData
from steadytune.store.record import RunRecord
from steadytune_trainer.checkpoint.restoring.verify import await_file
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.data.tokens.arrow_file import Tokens
from steadytune_trainer.export.publish import check_destination
from steadytune_trainer.runtime.context import Context
from steadytune_trainer.train.objectives import Objective
from steadytune_trainer.train.objectives.choice import objective_of, try_out
from steadytune_trainer.train.objectives.own import load_own_loss
from steadytune_trainer.train.setup.inputs import Inputs


@dataclass(frozen=True)
class ResolvedJob:
    record: RunRecord
    """Later stages add what they choose once for the whole run. `inputs` then writes it."""
    inputs: Inputs
    objective: Objective
    tokens: Tokens
    held_out: Tokens | None
    batches: Batches

    @property
    def all_tokens(self) -> list[Tokens]:
        return [each for each in (self.tokens, self.held_out) if each is not None]


def resolve(context: Context) -> ResolvedJob:
    """All ranks must call it."""
    spec, group, link = context.spec, context.group, context.link
    link.enter(WorkerPhase.PREPARING)
    inputs = Inputs(context)
    own_loss = load_own_loss(spec, context.assignment.root, group.from_leader(inputs.stored_loss_code))
    record = group.from_leader(partial(inputs.prepare, own_loss.code_hash if own_loss else None))
    if group.is_leader and not inputs.stored:
        check_destination(record)

    def opened(data: TokenizedData) -> Tokens:
        return Tokens(await_file(context.assignment.run_folder / data.path, link))

    objective, tokens = objective_of(spec, own_loss), opened(record.train)
    if own_loss:
        try_out(objective, spec, tokens[0], group.device)
    held_out = opened(record.eval) if record.eval else None
    return ResolvedJob(
        record, inputs, objective, tokens, held_out, Batches(len(tokens), spec, record.train.sizes)
    )
