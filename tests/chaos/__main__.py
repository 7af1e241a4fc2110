"""`make chaos`: a seeded random mix of faults, after which the state must be that of an undisturbed run."""

import argparse
import itertools
import random
import statistics
import tempfile
import traceback
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.chaos.campaign import RECIPES, REFERENCE, VOLUMES, disturb, shuffled
from tests.chaos.local import LocalTarget
from tests.chaos.script import SCRIPTS, ScriptTarget


def names_of(target, words):
    names = [name for name in dir(target) if name.startswith("fault_") and name != "fault_resize"]
    chosen = [name for name in names if any(word.replace(" ", "_") in name for word in words or [""])]
    if not chosen:
        raise SystemExit(f"No fault has such a name. Choose from: {', '.join(names)}")
    return chosen


def with_resizes(deck):
    while True:
        yield "fault_resize"
        yield from itertools.islice(deck, 5)


def targets(options, stack, home):
    if options.scripts:
        return ScriptTarget.factory(home)
    if options.gluster:
        from tests.chaos.gluster import GlusterTarget

        return GlusterTarget.factory(home)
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
    parser.add_argument(
        "--gluster", action="store_true", help="on GlusterFS, with a mount for each node; it needs root"
    )
    parser.add_argument(
        "--scripts", action="store_true", help="to a TRL script and a plain loop, with `steadytune run`"
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="WORDS", help="the faults with these in their names"
    )
    parser.add_argument("--recipes", nargs="+", choices=RECIPES | SCRIPTS, help="of the runs, in turn")
    options = parser.parse_args()
    recipes = SCRIPTS if options.scripts else RECIPES
    options.recipes = options.recipes or list(recipes)
    if not set(options.recipes) <= set(recipes):
        parser.error(f"--recipes: choose from {', '.join(recipes)}")
    if options.gluster:
        from tests.chaos.gluster import isolate

        isolate()

    home = Path(tempfile.mkdtemp(prefix="steadytune-chaos-"))
    print(f"Run folders are kept in {home}.", flush=True)
    rng, results, runs, deck = random.Random(options.seed), [], defaultdict(list), None
    failed = []
    with ExitStack() as stack:
        open_target = targets(options, stack, home)
        for number, done in enumerate(range(0, options.faults, options.per_run)):
            # Every other run is slow, and each recipe meets both volumes.
            recipe = options.recipes[(number + 1) // 2 % len(options.recipes)]
            volume = list(VOLUMES)[number % len(VOLUMES)]
            print(f"Run {number}: {recipe}, on the {volume} volume.", flush=True)
            try:
                with open_target(recipes[recipe] | {"nodes": options.nodes}, VOLUMES[volume]) as target:
                    deck = deck or shuffled(names_of(target, options.only), rng)
                    faults = with_resizes(deck) if recipe == "resized" else deck
                    count = min(options.per_run, options.faults - done)
                    results += disturb(target, rng, faults, count, volume == "slow")
                    runs[recipe].append(target.keep())
            except AssertionError:  # The other runs may show more.
                traceback.print_exc()
                failed.append(str(number))
        for recipe, folders in runs.items():
            with open_target(recipes[recipe] | {"nodes": options.nodes}, REFERENCE) as target:
                target.compare(folders, exact=recipe != "resized")

    print(f"\n{len(results)} faults in {sum(map(len, runs.values()))} runs, each named rightly.")
    print("Seconds until the next step was done, as median (least-most), and the most steps lost:")
    groups = defaultdict(list)
    for result in results:
        groups[result.name].append(result)
    for name, group in sorted(groups.items()):
        known = [each.seconds for each in group if each.source]
        figures = (
            f"{statistics.median(known):5.1f} ({min(known):.1f}-{max(known):.1f})" if known else "no restart"
        )
        print(f"  {name:50} {len(group):3} x  {figures:20} {max(each.lost for each in group)}")
    return f"These runs failed, and are not counted above: {', '.join(failed)}." if failed else None


raise SystemExit(main())
