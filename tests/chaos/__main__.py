"""`make chaos`: a seeded random mix of faults, after which the state must be that of an undisturbed run."""

import argparse
import random
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.chaos.campaign import RECIPES, compare, disturb
from tests.chaos.local import LocalTarget


def targets(options, stack, home):
    if not options.cluster:
        return LocalTarget.factory(home)
    from tests.chaos.cluster import ClusterTarget
    from tests.e2e.opening import open_cluster

    return ClusterTarget.factory(stack.enter_context(open_cluster()), home)


def main():
    parser = argparse.ArgumentParser(prog="make chaos ARGS=", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="how many in all (default: 200)")
    parser.add_argument("--per-run", type=int, default=25, help="faults in each run (default: 25)")
    parser.add_argument("--nodes", type=int, default=2, help="before any resize (default: 2)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--cluster", action="store_true", help="on the lab cluster, not with `steadytune run`"
    )
    options = parser.parse_args()

    home = Path(tempfile.mkdtemp(prefix="steadytune-chaos-"))
    print(f"Run folders are kept in {home}.", flush=True)
    rng, results, runs = random.Random(options.seed), [], defaultdict(list)
    with ExitStack() as stack:
        open_target = targets(options, stack, home)
        for number, done in enumerate(range(0, options.faults, options.per_run)):
            recipe = list(RECIPES)[number % len(RECIPES)]
            with open_target(RECIPES[recipe] | {"nodes": options.nodes}) as target:
                results += disturb(
                    target, rng, min(options.per_run, options.faults - done), recipe == "resized"
                )
                runs[recipe].append(target.keep())
        for recipe, folders in runs.items():
            with open_target(RECIPES[recipe] | {"nodes": options.nodes}) as target:
                compare(folders, target, exact=recipe != "resized")

    print(f"\n{len(results)} faults in {sum(map(len, runs.values()))} runs, each named rightly.")
    print("Seconds from the fault until the next step was done, as median (least-most):")
    groups = defaultdict(list)
    for result in results:
        groups[result.name, "" if result.rested else ", right after a restart"].append(result.seconds)
    for (name, when), times in sorted(groups.items()):
        known = [each for each in times if each is not None]
        figures = (
            f"{statistics.median(known):5.1f} ({min(known):.1f}-{max(known):.1f})" if known else "no restart"
        )
        print(f"  {name + when:52} {len(times):3} x  {figures}")


main()
