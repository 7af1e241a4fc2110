"""Our event files, as TensorBoard's own readers see them."""

import math

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util import tensor_util

from tests import faultfs
from tests.trainer.tracking.leader import board_points


def shown(leader, tag="loss"):
    return board_points(leader.folder.tensorboard, tag)


def test_a_restart_leaves_no_doubled_or_stale_step_for_any_reader(new_leader):
    leader = new_leader().start().train(1, 5).train(6, 6, evalLoss=9.0)
    leader.until(lambda: len(shown(leader)) == 6, "six steps")
    path = str(leader.folder.tensorboard)
    running = plugin_event_accumulator.EventAccumulator(path).Reload()
    classic = event_accumulator.EventAccumulator(path).Reload()

    leader.start(step=3).train(3, 3, evalLoss=7.0).train(4, 4).finish()

    expected = [(1, 1), (2, 1), (3, 1), (4, 2)]
    assert (shown(leader), shown(leader, "evalLoss")) == (expected, [(3, 7)])
    for tag, points in (("loss", expected), ("evalLoss", [(3, 7)])):
        assert [(each.step, each.value) for each in classic.Reload().Scalars(tag)] == points
        tensors = running.Reload().Tensors(tag)
        assert [(each.step, tensor_util.make_ndarray(each.tensor_proto)) for each in tensors] == points


def test_any_number_is_passed_on_and_a_run_may_begin_at_any_step(new_leader):
    leader = new_leader().start().train(1, 2)
    leader.until(lambda: shown(leader), "a step")

    leader.start().train(70_000, 70_000, gradNorm=math.inf, huge=1e300, note="text", skipped=True).finish()

    assert shown(leader) == [(70_000, 2)]
    assert shown(leader, "gradNorm") == shown(leader, "huge") == [(70_000, math.inf)]
    tags = event_accumulator.EventAccumulator(str(leader.folder.tensorboard)).Reload().Tags()["scalars"]
    assert sorted(tags) == ["gradNorm", "huge", "loss"]


def test_a_stale_attempt_adds_nothing(new_leader):
    stale = new_leader().start().train(1, 2)
    stale.until(lambda: len(shown(stale)) == 2, "two steps")
    (first,) = stale.folder.tensorboard.iterdir()
    with first.open("rb") as held_by_a_reader:
        held_by_a_reader.read()
        new_leader().start(step=1).train(2, 3).finish()

        stale.train(3, 9).finish()

        assert held_by_a_reader.read() == b""
    assert shown(stale) == [(1, 1), (2, 2), (3, 2)]


def test_it_can_be_switched_off(new_leader):
    leader = new_leader({"tensorboard": False}).start().train(1, 2)
    leader.finish()

    assert not leader.folder.tensorboard.exists()


@pytest.mark.skipif(not faultfs.available(), reason="needs FUSE")
def test_a_full_volume_without_rename_is_only_a_trouble_and_it_catches_up(new_leader, tmp_path):
    with faultfs.mounted(tmp_path / "fuse") as mount:
        limits = {"rename": ["*", "ENOSYS"], "chmod": ["*", "EPERM"]}
        leader = new_leader(folder=mount.path / "run").start().train(1, 3)
        leader.until(lambda: len(shown(leader)) == 3, "three steps")
        mount.set(write=["*/tensorboard/*", "ENOSPC"], **limits)

        leader.start(step=2).train(3, 4).until(lambda: leader.trouble, "the trouble")
        assert "TensorBoard gets no metrics; training is not affected. No space left" in leader.trouble
        mount.set(**limits)
        leader.finish()

        assert (shown(leader), leader.trouble) == ([(1, 1), (2, 1), (3, 2), (4, 2)], "")
        assert [event.type for event in leader.events] == ["trackerFailed", "tracker"]


def test_samples_are_shown_as_text(new_leader):
    leader = new_leader().start().train(1, 1, evalLoss=1.0, samples=[{"prompt": "a", "response": "*b*"}])
    leader.finish()

    (shown,) = (
        plugin_event_accumulator.EventAccumulator(str(leader.folder.tensorboard)).Reload().Tensors("samples")
    )
    assert shown.tensor_proto.string_val == [b"    Prompt: a\n    Response: *b*"]
