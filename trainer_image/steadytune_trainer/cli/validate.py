"""`steadytune validate`. It reads the model's configuration and the data, and writes nothing."""

import json as json_format
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from steadytune.spec import JobSpec
from steadytune.spec.jobfile import read_job
from steadytune.store import checkpoints
from steadytune.store.folder import RunFolder
from steadytune.store.record import RunRecord, check_settings, read_record
from steadytune.text import counted, printable
from steadytune.units import quantity_bytes, show_bytes, show_memory
from steadytune_trainer.checkpoint.starting import start_from
from steadytune_trainer.checkpoint.starting.inheritance import first_tokenizer
from steadytune_trainer.checkpoint.starting.peft_adapter import PeftAdapter
from steadytune_trainer.cli.activity import Activity
from steadytune_trainer.cli.duration import Duration
from steadytune_trainer.data import mix
from steadytune_trainer.data.batches import Batches
from steadytune_trainer.data.sources.files import check_paths, find
from steadytune_trainer.data.sources.request import Request
from steadytune_trainer.data.tokens.examples import ExampleMaker
from steadytune_trainer.data.tokens.survey import Survey, describe_lengths, survey
from steadytune_trainer.hub import buckets
from steadytune_trainer.local import printing
from steadytune_trainer.model.base import source, tokenizer
from steadytune_trainer.model.base.new_tokens import Vocabulary
from steadytune_trainer.model.base.tokenizer import JobTokenizer
from steadytune_trainer.model.precision import precision_of
from steadytune_trainer.model.skeleton import Skeleton
from steadytune_trainer.preflight import advice, checklist, disk
from steadytune_trainer.preflight.checklist import Needs
from steadytune_trainer.preflight.fitting import Fitting
from steadytune_trainer.preflight.node_counts import NodeCounts
from steadytune_trainer.preflight.tiers import TierPlan
from steadytune_trainer.runtime import memory
from steadytune_trainer.train.objectives.choice import objective_of, try_out
from steadytune_trainer.train.objectives.own import load_own_loss
from steadytune_trainer.train.setup import same_run
from steadytune_trainer.train.setup.tokenizing import example_maker
from steadytune_trainer.train.watching.flops import Flops

ASSUMED_GPU_BYTES = 80 * 2**30


def main(job: Path, changes: list[str], gpu_memory: int | None, output: Path | None, json: bool) -> int:
    spec, root, warnings = read_job(job, changes), job.parent, list[str]()
    check_paths(root, spec.data)
    if output:
        RunFolder(output).check("--output")
        check_settings(RunFolder(output), spec)
    stored = read_record(RunFolder(output)) if output else None
    own_loss = load_own_loss(spec, root, stored.loss_code if stored else None)
    if spec.suspend:
        warnings.append("spec.suspend is true, so the job will not start until that is changed.")
    with Activity() as activity:
        folder, commit = source.fetch(spec.model, root, None, weights=False, on_progress=activity.tell)
    has_weights = not commit and any(path.suffix == ".safetensors" for path in source.model_files(folder))
    with Activity() as activity:
        own = _tokenizer(spec, root, folder, stored, activity)
    vocabulary = Vocabulary.of_run(stored.model) if stored else own.vocabulary
    skeleton = Skeleton.build(folder, spec, with_weights=has_weights, vocabulary=vocabulary)
    if not (commit or has_weights or spec.model.name.startswith(buckets.SCHEME)):
        warnings.append(f"{folder} has no .safetensors weights. They are needed to run the job.")
    with Activity() as activity:
        if stored:
            _check_same_data(spec, root, stored, activity)
        kept = _stored_tokens(stored, output) if stored and output else None
        train, held_out = kept or _survey(spec, root, own, activity, warnings)
    if own_loss:
        try_out(objective_of(spec, own_loss), spec, train.sample, torch.device("cpu"))
    batches = Batches(len(train.lengths), spec, _sizes(spec, train))
    lengths = batches.lengths_to_plan(train.lengths)
    newest = checkpoints.latest(RunFolder(output)) if output else None
    same_run.check_length(newest.step if newest else 0, batches.total_steps)
    if spec.start_from and spec.start_from.adapter and not newest:
        with Activity() as activity:
            PeftAdapter.find(spec, root, skeleton, activity.tell, lambda: None)
    elif spec.start_from and not newest:
        checkpoint, other = start_from.find(spec, root, skeleton.trainable, lambda _: None)
        if spec.start_from.restore == "all":
            start_from.check_length(checkpoint.step, batches.total_steps)
        if _has_tokenizer(folder):
            start_from.check_tokens(spec, train.fingerprint, other)

    gpu = _gpu_bytes(spec, gpu_memory)
    precision = precision_of(spec, "cuda" if gpu else "cpu")

    def fitting_of(sized: JobSpec) -> Fitting:
        return Fitting(skeleton, sized, lengths, precision, advice.Capacity(gpu, _host_bytes(spec)))

    def lack_of_memory(sized: JobSpec) -> str | None:
        return advice.lack_of_memory((smaller := fitting_of(sized)).estimate(smaller.choose()), capacity)

    fitting = fitting_of(spec)
    plan = fitting.estimate(passes := fitting.choose())
    room = disk.room_bytes(output or root, plan.checkpoint_bytes) if output or not spec.storage else None
    capacity = advice.Capacity(gpu, _host_bytes(spec), room)
    subject = checklist.Subject(
        fitting,
        plan,
        capacity,
        checklist.by_field(spec, train.by_source),
        lambda: max(each.largest_token for each in (train, held_out) if each),
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
    )
    is_for_here = not (spec.storage or spec.resources or gpu_memory)
    available = {Needs.PLAN: True, Needs.TOKENS: _has_tokenizer(folder), Needs.MACHINE: is_for_here}
    at_hand = [needs for needs, is_there in available.items() if is_there]
    warnings += checklist.run(subject, at_hand)
    unchecked = checklist.left_out(at_hand, _only_in_a_run(spec, has_weights, bool(stored)))
    tiers = TierPlan.of(spec, plan, capacity.host)
    counts = NodeCounts.of(spec, lack_of_memory)
    warnings += filter(None, [tiers.shortage(), counts.warning()])
    trained = float(lengths.sum()) * train.summary.trained_tokens / train.summary.tokens
    epoch_flops = Flops.of(skeleton).of_lengths(lengths.astype(float), trained)
    duration = Duration.of(spec, plan, epoch_flops * plan.steps / plan.steps_per_epoch)
    if json:
        chosen = passes.model_dump(exclude={"ranks"}) | {
            "notChecked": unchecked,
            "seconds": duration.seconds,
            "gpuHours": duration.gpu_hours,
            "assumption": duration.assumption,
        }
        print(json_format.dumps(_facts(spec, tiers, counts, train, held_out, warnings) | chosen, indent=1))
    else:
        a_pass = advice.describe_passes(passes, fitting.blocks)
        printing.result(*_describe(spec, tiers, a_pass, duration, counts, capacity, train, held_out), "")
        for needs, names in unchecked.items():
            printing.result(f"Not checked without {needs}: {'; '.join(names)}.")
    sys.stdout.flush()
    for warning in warnings:
        printing.note(f"warning: {warning}")
    return 0


def _tokenizer(
    spec: JobSpec, root: Path, folder: Path, stored: RunRecord | None, activity: Activity
) -> JobTokenizer:
    if stored:
        return JobTokenizer(folder, spec.model, stored.model.chat_template_text, stored.model.inherited)
    if not _has_tokenizer(folder):
        return JobTokenizer(folder, spec.model)
    template = tokenizer.fetch_template(spec.model, root, activity.tell)
    return first_tokenizer(spec, root, folder, template, activity.tell)


def _check_same_data(spec: JobSpec, root: Path, stored: RunRecord, activity: Activity) -> None:
    """A run keeps a hub data set at its first commit, whatever the hub has now."""
    for requests, known in ((Request.train(spec.data), stored.train), (Request.eval(spec.data), stored.eval)):
        for request, was in zip(requests, known.parts if known else (), strict=False):
            if known and not request.hub:
                found = find(root, spec.data, replace(request, endings=known.endings), None, activity.tell)
                same_run.identify(found, was, lambda: None)


def _stored_tokens(stored: RunRecord, output: Path) -> tuple[Survey, Survey | None] | None:
    """A run resumes on the tokens that it has, if they are intact."""
    for each in filter(None, (stored.train, stored.eval)):
        if not (each.summary and each.file.matches(output / each.path)):
            return None
    held_out = Survey.of_stored(stored.eval, output) if stored.eval else None
    return Survey.of_stored(stored.train, output), held_out


def _only_in_a_run(spec: JobSpec, has_weights: bool, resumes: bool) -> list[tuple[str, Needs]]:
    """The checks that are a part of loading, and so not on the checklist."""
    of_weights = {
        "that the weights fit config.json": not has_weights,
        "that the model and its template are those that the run began with": resumes,
        "that the checkpoint to start from is intact and fits": resumes or bool(spec.start_from),
        "whether the rows of an end token must be trained too": bool(spec.lora) and not resumes,
    }
    found = [(name, Needs.WEIGHTS) for name, applies in of_weights.items() if applies]
    trial = "a trial save and upload" if spec.export.publish else "a trial save"
    return [*found, (f"the GPUs and {trial}", Needs.MACHINE)]


def _has_tokenizer(folder: Path) -> bool:
    paths = source.model_files(folder)
    return any(path.name.startswith(("tokenizer", "vocab")) or path.suffix == ".model" for path in paths)


def _survey(
    spec: JobSpec, root: Path, own: JobTokenizer, activity: Activity, warnings: list[str]
) -> tuple[Survey, Survey | None]:
    own.check_length(spec.data)
    if _has_tokenizer(own.folder):
        maker = example_maker(own, spec.data)
    else:
        warnings.append(
            f"{own.folder} has no tokenizer, which is needed to run the job. Words stand in for tokens here."
        )
        maker = ExampleMaker(_word_counter(), spec.data, datetime.now().astimezone(), own.most_tokens)
    return survey(root, spec, maker, activity.show, activity.tell)


def _sizes(spec: JobSpec, train: Survey) -> list[int]:
    return [each.examples for each in train.by_source if spec.data.sources]


def _shares(spec: JobSpec, train: Survey) -> list[dict[str, Any]]:
    return mix.shares(spec.data, train.by_source) if spec.data.sources else []


def _objective(spec: JobSpec) -> str | None:
    name = spec.training.loss and printable(spec.training.loss)
    if not (wanted := spec.preference):
        return name and f"{name}, for each example"
    reference = "; the reference is computed once, before step 1" if wanted.needs_reference else ""
    return f"{name or f'{wanted.loss} with beta {wanted.beta_or_default:g}'}, for each pair{reference}"


def _word_counter() -> PreTrainedTokenizerBase:
    core = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return TokenizersBackend(tokenizer_object=core, eos_token="</s>")


def _gpu_bytes(spec: JobSpec, named: int | None) -> int | None:
    """None if the job would train on the CPU."""
    if named:
        return named
    if not torch.cuda.is_available():
        return ASSUMED_GPU_BYTES if spec.gpus_per_node else None
    total: int = torch.cuda.get_device_properties(0).total_memory
    return total


def _host_bytes(spec: JobSpec) -> int | None:
    """A job with a volume is meant for a cluster, of which this machine says nothing."""
    limit = quantity_bytes((spec.resources.limits or {}).get("memory")) if spec.resources else None
    return limit or (None if spec.storage else memory.limit_bytes() // spec.nodes)


def _describe(
    spec: JobSpec,
    tiers: TierPlan,
    passes: str,
    duration: Duration,
    counts: NodeCounts,
    capacity: advice.Capacity,
    train: Survey,
    held_out: Survey | None,
) -> list[str]:
    def within(need: int, has: int | None, show: Callable[[float], str] = show_memory) -> str:
        return show(need) + (f" of {show(has)}" if has else "")

    plan = tiers.estimate
    held, device = plan.memory, "GPU" if plan.on_gpu else "CPU"
    parts = (
        f"weights {show_memory(held.weights)}, optimizer {show_memory(held.optimizer)}, gathered layers "
        f"{show_memory(held.gathered)}, activations of {plan.micro_batch_tokens:,} tokens "
        f"{show_memory(held.activations)}"
    )
    epoch = Batches(len(train.lengths), spec, _sizes(spec, train)).of_epoch()
    tokens = int(train.lengths[epoch].sum()) * plan.steps // plan.steps_per_epoch
    warmup = f"{spec.training.warmup(plan.steps):,} of warm-up"
    ranks = counted(spec.workers_per_node, f"{device} rank")
    quantized = " (NF4)" if spec.model.quantization else ""
    saved = f"{show_bytes(plan.checkpoint_bytes)} each, up to {plan.checkpoints_kept} on disk at once"
    rows: dict[str, str | list[str] | None] = {
        "Model": f"{spec.model.name}{quantized}: {plan.parameters:,} parameters",
        "Trainable": f"{plan.trainable:,} parameters ({plan.trainable / plan.parameters:.2%})",
        "Data": train.summary.describe(),
        "Sources": list(map(mix.describe, _shares(spec, train))),
        "Loss": _objective(spec),
        "Evaluation": held_out.summary.describe() if held_out else "none",
        "Steps": f"{plan.steps:,} ({plan.steps_per_epoch:,} an epoch, {warmup}), about {tokens:,} tokens",
        "Ranks": f"{counted(spec.nodes, 'pod')} of {ranks}, in {plan.precision}, {plan.grid.describe()}",
        "Nodes": counts.describe() if spec.is_elastic else None,
        "A pass": passes,
        "Time": duration.describe(),
        "GPU memory": f"about {within(plan.gpu_bytes, capacity.gpu)} on each GPU ({parts})"
        if plan.on_gpu
        else None,
        "Host memory": f"about {within(tiers.host_bytes, capacity.host)} in each pod ({tiers.describe()}"
        f"{'' if plan.on_gpu else f'; for each rank, {parts}'})",
        "Checkpoint": saved if spec.checkpoint.enabled else "none",
        "A crash": f"costs {tiers.cost_of_crash()}",
        "A lost node": f"costs {tiers.cost_of_lost_node()}",
        "Export": show_bytes(plan.export_bytes) if spec.export.enabled else "none",
        "Disk": within(plan.disk_bytes, capacity.disk, show_bytes) + ", besides the base model",
    }
    table = []
    for name, text in rows.items():
        for number, line in enumerate([text] if isinstance(text, str) else text or []):
            table.append(f"{'' if number else name + ':':<13}{line}")
    return [*table, "", *describe_lengths(train).splitlines()]


def _facts(
    spec: JobSpec,
    tiers: TierPlan,
    counts: NodeCounts,
    train: Survey,
    held_out: Survey | None,
    warnings: list[str],
) -> dict[str, object]:
    plan, fitting = tiers.estimate, tiers.tiers
    return {
        "parameters": plan.parameters,
        "trainableParameters": plan.trainable,
        "steps": plan.steps,
        "stepsPerEpoch": plan.steps_per_epoch,
        "precision": plan.precision,
        "layout": {"replicas": plan.grid.replicas, "shards": plan.grid.shards, "tensor": plan.grid.tensor},
        "nodeCounts": counts.working,
        "residentWeights": plan.grid.resident,
        "rankMemory": asdict(plan.memory),
        "gpuBytes": plan.gpu_bytes,
        "hostBytes": tiers.host_bytes,
        "tiers": {
            "memory": fitting.keeps,
            "slots": fitting.slots,
            "replicas": fitting.replicas,
            "replicaSlots": fitting.replica_slots,
            "frozenWeights": fitting.base,
            "bytes": tiers.bytes_by_tier(fitting),
            "limitForAllBytes": tiers.limit_for(tiers.wanted),
            "crashCosts": tiers.cost_of_crash(),
            "lostNodeCosts": tiers.cost_of_lost_node(),
        },
        "checkpointBytes": plan.checkpoint_bytes,
        "checkpointsKept": plan.checkpoints_kept,
        "exportBytes": plan.export_bytes,
        "diskBytes": plan.disk_bytes,
        "data": train.summary.plain(),
        "sources": _shares(spec, train),
        "evalData": held_out and held_out.summary.plain(),
        "warnings": warnings,
    }
