"""The trainer image has all that a demanding job needs, and the status tells how that job went."""

import json


def test_qlora_over_two_pods_stops_early_and_exports_its_best_step(new_job, tmp_path):
    job = new_job(
        model={"quantization": {}},
        data={"split": "train[:50%]", "evalFraction": 0.25},
        training={"epochs": 50, "learningRate": 0.03, "schedule": "constant", "tensorParallel": 2},
        evaluation={"earlyStopPatience": 1},
        export={"select": "best"},
    ).apply()

    status = job.phase("Succeeded")
    (best,) = job.details("earlyStop", "bestStep")
    assert best < status["step"] < status["totalSteps"]
    assert status["message"].startswith(f"Stopped early at step {status['step']}")
    assert (status["data"]["rows"], status["evalData"]["rows"]) == (8, 3)
    (warning,) = (each for each in status["conditions"] if each["type"] == "PlanWarning")
    assert "no plan to split down_proj, gate_proj, up_proj over 2" in warning["message"], "47 is odd"

    job.apply(export={"merge": True})
    job.until(lambda status: status["restarts"] == 1 and status["phase"] == "Succeeded", "it had merged")
    run = job.fetch(tmp_path)
    assert json.loads((run.path / "merged/steadytune.json").read_text())["step"] == best
    assert len(run.metrics()) == status["step"]
    assert list(run.path.glob("tensorboard/events.*"))
