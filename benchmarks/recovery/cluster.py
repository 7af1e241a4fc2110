"""On the lab cluster: restarting in place, beside re-creating all pods as operators without agents must.

Both are our own job on the tiny model, with the image already on the nodes.
"""

import time
from datetime import datetime

from benchmarks.harness import figures
from tests.e2e.jobs import Job, build_inputs
from tests.e2e.opening import open_cluster
from tests.runs import Folder, wait_for

IN_PLACE, ANEW = "A worker killed, restart in place", "All pods re-created"


def measure(work):
    results = {IN_PLACE: [], ANEW: []}
    with open_cluster() as cluster, cluster.workspace() as workspace:
        workspace.put(build_inputs(work.home), ".")
        job = Job(cluster, workspace, training={"epochs": 1000}, checkpoint={"everySteps": 1})
        folder, step = Folder(workspace.data.folder / job.folder), 2
        gate = job.add_fault("gate", 0, step, untilStop=False)
        job.apply()
        for way in [*results] * work.rounds:
            job.reach(gate)
            job.saved(step - 1)
            gate = job.add_fault("gate", 0, step + 1, untilStop=False)
            if way == IN_PLACE:
                job.signal_worker(1)
            else:
                job.kubectl("delete", "pods", *job.status()["pods"], "--force", "--grace-period=0")
            began = time.time()
            (line,) = wait_for(lambda step=step: folder.metrics()[step - 1 :], f"step {step}")
            if way == IN_PLACE:  # `kubectl exec` returns only some time after the kill.
                began = min(began, datetime.fromisoformat(folder.details("failure", "time")[-1]).timestamp())
            results[way].append(line["time"] - began)
            figures.progress(f"cluster: {way}: {results[way][-1]:.2f} s")
            step += 1
    return results


def report(results, on_gpu):
    rows = [[way, figures.show(samples, " s")] for way, samples in results.items()]
    ratio = figures.median(results[ANEW]) / figures.median(results[IN_PLACE])
    return figures.table(["On the cluster", "Until the next step is done"], rows), [
        figures.verdict("Times faster", ratio, 8)
    ]
