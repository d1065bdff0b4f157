"""The stand-in GPU is worth only as much as it refuses and freezes."""

import warnings

import pytest
import stand_in_gpu
import torch


@pytest.fixture(autouse=True)
def refusals():
    with stand_in_gpu.installed() as heard:
        yield heard


def ones(*shape):
    return torch.ones(shape, device="cuda")


def captured(work):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    return graph


def on_another_stream(tensor):
    with torch.cuda.stream(torch.cuda.Stream()):
        return tensor.sum()


def test_results_and_gradients_are_where_cuda_would_have_them():
    weight = torch.ones(2, requires_grad=True)
    layer = torch.nn.Linear(2, 3).cuda()
    loss = layer(weight.cuda()).sum() * torch.tensor(2.0)
    loss.backward()
    made = [loss, layer.weight.grad, torch.zeros_like(loss), torch.tensor([1], device="cuda:0")]
    assert all(tensor.device == torch.device("cuda", 0) for tensor in made)
    assert weight.grad.is_cpu and loss.cpu().is_cpu and loss.new_zeros(1, device="cpu").is_cpu
    assert weight.grad.tolist() == (2 * layer.weight.sum(0)).tolist()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(2), "same device"),
        (lambda x: torch.ones(()).add_(x.sum()), "same device"),
        (lambda x: torch.ones(9)[x.long()], "same device"),
        (lambda x: x.index_select(0, torch.tensor([0])), "same device"),
        (lambda x: x.numpy(), r"Tensor\.cpu"),
        (lambda x: x.normal_(generator=torch.Generator()), "'cuda' device type for generator"),
        (lambda x: torch.rand(1, generator=torch.Generator("cuda")), "'cpu' device type"),
        (lambda x: x.long() @ x.long(), "not implemented for 'torch.int64'"),
        (lambda x: x.to("cpu", non_blocking=True).sum(), "nobody has waited for"),
        (lambda x: on_another_stream(x + 1), "another stream writes"),
    ],
)
def test_what_cuda_would_refuse_or_get_wrong_is_refused(fault, message, refusals):
    with pytest.raises((RuntimeError, TypeError), match=message):
        fault(ones(2))
    assert len(refusals) == 1


def test_strict_mode_refuses_an_operation_without_a_deterministic_form(request):
    assert ones(2, 2).median(dim=0).values.tolist() == [1, 1]
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    assert torch.ones(2, 2).median(dim=0).values.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="median_cuda does not have a deterministic"):
        ones(2, 2).median(dim=0)


def test_a_copy_to_the_host_arrives_when_the_host_has_waited():
    values = ones(2).to("cpu", non_blocking=True).numpy()
    assert not (values == 1).any()
    torch.cuda.current_stream().synchronize()
    assert (values == 1).all()


def test_capture_computes_nothing_and_a_replay_runs_no_python():
    total, step, calls = 0 * ones(2), ones(2), []

    def work():
        calls.append(len(calls) + 1)
        total.add_(step * calls[-1])

    graph = captured(work)
    graph.replay()
    step.fill_(10)
    graph.replay()
    assert (total.tolist(), calls) == ([11, 11], [1])


def test_a_graph_freezes_addresses_and_numbers_on_the_host():
    total, step, factor = 0 * ones(1), ones(1), torch.tensor(3.0)
    graph, first_memory = captured(lambda: total.add_(step * factor)), step.data
    step.data = 5 * ones(1)
    factor.fill_(7)
    graph.replay()
    assert total.item() == 3
    del first_memory
    with pytest.raises(RuntimeError, match="memory that has been freed"):
        graph.replay()
    graph.reset()
    with pytest.raises(RuntimeError, match="after its reset"):
        graph.replay()


def test_replays_draw_what_plain_calls_would_and_leave_the_hosts_generator_alone():
    torch.manual_seed(0)
    expected, drawn = [torch.rand(3).tolist() for _ in range(2)], ones(3)
    torch.manual_seed(0)
    graph = captured(lambda: drawn.copy_(torch.rand(3, device="cuda")))
    for each in expected:
        graph.replay()
        assert drawn.tolist() == each
    assert torch.rand(3).tolist() == expected[0]


WAITS = [
    lambda x: x.sum().item(),
    lambda x: bool(x[0] > 0),
    lambda x: x.tolist(),
    lambda x: x.cpu(),
    lambda x: x[x > 0],
    lambda x: x.nonzero(),
    lambda x: x.long().bincount(),
    lambda x: x.new_tensor([1.0, 2.0]),
    lambda x: x.copy_(torch.ones(2)),
]


@pytest.mark.parametrize("work", WAITS)
def test_a_wait_for_the_device_is_announced_and_cannot_be_captured(work):
    values = ones(2)
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        captured(lambda: work(values))
    torch.cuda.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="synchronizing"):
        work(values)


@pytest.mark.parametrize("as_in_2_14", [True, False])
def test_the_first_draw_of_a_capture_waits_as_in_torch_2_14(as_in_2_14, monkeypatch):
    monkeypatch.setattr(stand_in_gpu.state.device, "first_draw_waits", as_in_2_14)
    values = ones(2)
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True, action="always") as caught:
        captured(lambda: values.uniform_().uniform_())
    assert len(caught) == as_in_2_14
