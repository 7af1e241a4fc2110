"""Whether a node's memory stays flat over many snapshots and restarts."""

from benchmarks.harness import contenders, figures
from benchmarks.harness.work import job
from benchmarks.recovery.tiers import NODES
from tests.runs import Folder

RESTARTS, STEPS_BETWEEN = 50, 40
COMPARED = 10


def measure(work):
    model = work.random_llama("small")
    saving = {"memory": {"everySteps": 1}}
    spec = job(
        model, work.made_up_rows(model, 64 * NODES, 16), NODES, 1, lora=False, nodes=NODES, checkpoint=saving
    )
    samples = []
    with contenders.ours(work.home / "ours", spec) as ours:
        for number in range(RESTARTS + 1):
            ours.turns.allow(step := STEPS_BETWEEN * (number + 1))
            workers = ours.all_ranks("waiting", step + 1)
            ours.settle()
            agents = ours.agents()
            samples.append(
                {
                    "nodeBytes": max(ours.node_bytes()),
                    "agentBytes": max(each.memory_full_info().uss for each in agents),
                    "descriptors": max(each.num_fds() for each in agents),
                }
            )
            figures.progress(f"soak: step {step}: {samples[-1]}")
            if number < RESTARTS:
                ours.kill(workers[number % NODES]["pid"])
    return {
        "samples": samples,
        "steps": step,
        "sources": Folder(ours.home / "run").details("start", "source")[1:],
    }


def report(results, on_gpu):
    samples, sources = results["samples"], results["sources"]

    def ends(name, unit=1):
        return [
            [each[name] / unit for each in part] for part in (samples[1 : COMPARED + 1], samples[-COMPARED:])
        ]

    rows = [
        ["A node's memory, MB", *map(figures.show, ends("nodeBytes", 1e6))],
        ["Its agent's own, MB", *map(figures.show, ends("agentBytes", 1e6))],
        ["The agent's open files", *map(figures.show, ends("descriptors"))],
    ]
    early, late = map(figures.median, ends("nodeBytes"))
    header = [f"Over {results['steps']:,} steps", f"The first {COMPARED} restarts", f"The last {COMPARED}"]
    from_memory = sources.count("memory")
    return figures.table(header, rows), [
        figures.verdict("Percent of growth", 100 * (late / early - 1), 1, at_most=True),
        figures.check(
            "Every restart was from memory", from_memory == len(sources), f"{from_memory} of {len(sources)}"
        ),
    ]
