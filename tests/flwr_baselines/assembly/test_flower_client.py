import pytest
import tiny
import torch
from processes import ends
from safetensors.torch import load_file

from flwr_baselines import InputError

FLOWERS = {"client": "flower_quickstart:FlowerClient"}


def in_float64(classes, channels):
    """The two clients order a batch differently, and float32's rounding can tip a ReLU."""
    return tiny.Net(classes, channels, dropout=0).double()


def test_on_whole_batches_it_trains_as_our_client_does(caplog):
    plain = {"data.augment": False, "model": in_float64, "client.batch_size": 999}
    tiny.run("stock", FLOWERS | plain | {"client.epochs": 2})
    tiny.run("ours", plain | {"client.epochs": 2})
    torch.testing.assert_close(
        *(load_file(f"{out}/model.safetensors") for out in ("stock", "ours")), rtol=0, atol=1e-12
    )
    assert caplog.messages == [
        "FlowerClient takes its own steps, so these keys have no effect: client.lr."
    ]


def test_it_has_one_hash_in_every_runtime_with_local_and_frozen_tensors(deploy):
    overrides = FLOWERS | {"strategy": "fedper", "model.freeze": "body.0", "client.rate": 0.1}
    deployment = deploy(overrides)
    processes = deployment.server(), deployment.client("0-5")
    tiny.run("local", overrides)
    tiny.run("ray", overrides | {"rounds": 1})
    tiny.resume("ray", rounds=4, runtime={"engine": "ray", "workers": 1})
    for process in processes:
        ends(process)
    assert tiny.outcome("out") == tiny.outcome("local") == tiny.outcome("ray")


@pytest.mark.parametrize("api", ["server", "serverapp"])
def test_a_client_fn_keeps_its_state_and_its_own_count_under_flowers_strategies(api):
    client = {"name": "flower_quickstart:client_fn", "stride": 10}
    overrides = {"client": client, "strategy": f"flwr.{api}.strategy:FedAvg", "model": "lenet"}
    tiny.run("out", overrides | {"clients_per_round": 6, "rounds": 1})
    tiny.resume("out", rounds=2)
    assert [line["visits"] for line in tiny.lines("out")] == [10, 20]
    mean = sum(k * (k + 1) for k in range(6)) / sum(range(1, 7))
    assert load_file("out/model.safetensors")["head.bias"].tolist() == pytest.approx([mean] * 10)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *(({"strategy": m}, "takes its own steps") for m in ("scaffold", "fedprox", "moon")),
        ({"client": "flower_quickstart:Needy"}, "Needy needs `tokenizer`; set client.tokenizer"),
        ({"client": "flower_quickstart:with_own_net"}, "2 arrays that are not the 9 of the"),
        ({"client": "flower_quickstart:make_net"}, "neither a clients.Client nor a NumPyClient"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.run("out", FLOWERS | overrides)


def test_a_speed_option_stays_off_with_a_warning(caplog):
    assert tiny.run("out", FLOWERS | {"runtime.precision": "bf16"})["tuning"]["precision"] != "bf16"
    assert "runtime.precision stays off: a client of Flower's takes its own steps" in caplog.text
