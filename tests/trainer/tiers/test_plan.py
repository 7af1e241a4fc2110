import random
from collections import Counter

import pytest

from steadytune.spec.jobfile import parse_spec
from steadytune_trainer.tiers.plan import SPARE_SHARE, Tiers, holders


def wanted(nodes=8, **checkpoint):
    return Tiers.wanted(
        parse_spec({"model": {"name": "m"}, "data": {"train": "d"}, "nodes": nodes, "checkpoint": checkpoint})
    )


@pytest.mark.parametrize(
    ("tiers", "expected"),
    [
        (wanted(), Tiers(5, 3, 1, True)),
        (wanted(nodes=1), Tiers(3, 0, 0, True)),
        (wanted(memory={"replicas": 0}), Tiers(3, 0, 0, True)),
        (wanted(nodes=3, memory={"replicas": 8}), Tiers(5, 3, 2, True)),
        (wanted(memory={"enabled": False}), Tiers()),
        (wanted(enabled=False), Tiers()),
    ],
)
def test_what_a_spec_asks_for(tiers, expected):
    assert tiers == expected


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        (0, Tiers(1)),
        (1.9, Tiers(1)),
        (2, Tiers(2)),
        (4.9, Tiers(3)),
        (5, Tiers(3, 2, 1)),
        (7, Tiers(3, 2, 2)),
        (11, Tiers(5, 3, 2)),
        (14, Tiers(5, 3, 2, base=True)),
    ],
)
def test_as_much_is_planned_as_fits(states, expected):
    spare = states * 1000 / SPARE_SHARE + 1

    assert wanted(memory={"replicas": 2}).within(spare, state_bytes=1000, base_bytes=3000) == expected


@pytest.mark.parametrize("seed", range(40))
def test_replicas_are_on_other_machines_and_evenly_spread_where_the_pods_are(seed):
    rng = random.Random(seed)
    machines, each = rng.randint(2, 6), rng.randint(1, 3)
    hosts = [str(machine) for machine in range(machines) for _ in range(each)]
    if shuffled := seed % 2:
        rng.shuffle(hosts)
    replicas = rng.randint(1, machines - 1)

    found = holders(hosts, replicas)

    for node, others in enumerate(found):
        assert len(set(others)) == replicas
        assert hosts[node] not in {hosts[other] for other in others}
    assert shuffled or set(Counter(other for others in found for other in others).values()) == {replicas}


def test_on_one_machine_a_replica_still_goes_to_another_pod():
    assert holders(["a"] * 3, 1) == [[1], [2], [0]]
