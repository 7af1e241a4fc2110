"""`steadytune checkpoints`. It only reads, so it is safe beside a running job."""

import json as json_format
from pathlib import Path
from typing import Any

from steadytune.store import checkpoints, files
from steadytune.store.checkpoints import Checkpoint
from steadytune.store.choice import open_run
from steadytune.store.manifest import Damaged
from steadytune.units import show_bytes, show_seconds
from steadytune_trainer.cli import FAILED
from steadytune_trainer.local import printing

_HEADS = ("STEP", "EVAL LOSS", "SIZE", "SAVED (UTC)", "TOOK", "BLOCKED", "STATE", "PATH")


def main(folder: Path, verify: bool, json: bool) -> int:
    run = open_run(folder)
    entries = [entry for each in checkpoints.committed(run) if (entry := _inspect(each, verify))]
    if json:
        print(json_format.dumps(entries, indent=1))
    elif entries:
        rows = [_HEADS, *map(_row, entries)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            printing.result("  ".join(map(str.ljust, row, widths)).rstrip())
    else:
        printing.note(f"{folder} has no checkpoint yet.")
    damaged = [entry for entry in entries if entry["state"] == "damaged"]
    for entry in damaged:
        printing.note(f"Step {entry['step']} is damaged: {entry['damage']}")
    return FAILED if verify and damaged else 0


def _inspect(checkpoint: Checkpoint, verify: bool) -> dict[str, Any] | None:
    entry: dict[str, Any] = {"step": checkpoint.step, "attempt": checkpoint.attempt}
    try:
        entry |= checkpoint.status(checkpoint.read_manifest()).plain()
        if verify:
            checkpoint.verify()
        damage = None if verify else checkpoint.known_damage()
    except (Damaged, OSError) as error:
        if not checkpoint.is_committed():  # A running job has just pruned it.
            return None
        damage = files.explain(error) if isinstance(error, OSError) else f"{error}."
    entry["path"] = str(checkpoint.path.absolute())
    if damage:
        return entry | {"state": "damaged", "damage": damage}
    return entry | {"state": "verified" if verify else "complete"}


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    facts = ["-"] * 4
    if timings := entry.get("timings"):
        saved = entry["time"][:19].replace("T", " ")
        costs = (show_seconds(timings[name]) for name in ("commitSeconds", "blockedSeconds"))
        facts = [show_bytes(entry["bytes"]), saved, *costs]
    loss = f"{entry['evalLoss']:.4f}" if "evalLoss" in entry else "-"
    return str(entry["step"]), loss, *facts, entry["state"], entry["path"]
