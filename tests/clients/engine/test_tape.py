"""The stand-in for CUDA graphs is worth only as much as it freezes and refuses."""

import pytest
import torch

from benchmarks.tape import CaptureRefused, TapeStream


def test_capture_computes_nothing_and_a_replay_runs_no_python():
    total, step, calls = torch.zeros(2), torch.ones(2), []

    def work():
        calls.append(len(calls) + 1)
        total.add_(step * calls[-1])

    replay = TapeStream().record(work)
    assert total.tolist() == [0, 0]
    replay()
    step.fill_(10)
    replay()
    assert (total.tolist(), calls) == ([11, 11], [1])


def test_an_address_is_frozen():
    total, step = torch.zeros(()), torch.ones(())
    replay = TapeStream().record(lambda: total.add_(step))
    step.data = torch.tensor(5.0)
    replay()
    assert total == 1


def test_replays_draw_what_plain_calls_would():
    torch.manual_seed(0)
    expected, drawn = [torch.rand(3), torch.rand(3)], torch.zeros(3)
    torch.manual_seed(0)
    replay = TapeStream().record(lambda: drawn.copy_(torch.rand(3)))
    for each in expected:
        replay()
        assert torch.equal(drawn, each)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0] > 0),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.long().bincount(),
        lambda x: x + torch.tensor([1.0, 2.0]),
    ],
)
def test_what_waits_for_the_device_is_refused(work):
    values = torch.ones(2)
    with pytest.raises(CaptureRefused):
        TapeStream().record(lambda: work(values))


def test_a_released_graph_cannot_be_replayed():
    stream, values = TapeStream(), torch.ones(2)
    replay = stream.record(values.neg_)
    stream.release()
    with pytest.raises(RuntimeError, match="after its release"):
        replay()
