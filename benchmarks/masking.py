"""What secure aggregation adds to a round of ten ResNet-18 sites, in CPU time and in bytes."""

import argparse
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from benchmarks.watch import scratch
from clients import Instruction, Layout, Update
from clients.protocol import Failure, bytes_in
from clients.transforms.fixed_point import FixedPoint
from flwr_baselines.assembly.building.model import ModelSpec
from flwr_baselines.config.schema import ModelConfig
from flwr_baselines.deployment.masking.messages import MASKED, AskMasked, Request
from flwr_baselines.deployment.masking.server_side import MaskedSum, Sites
from flwr_baselines.deployment.masking.site_side import Masker
from strategies.transforms.secure_sum import SecureSum, SumPlan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--model", default="resnet18")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = ModelSpec(ModelConfig(name=options.model), 10, 3, (32, 32), seed=0).build(
        torch.device("cpu")
    )
    layout, start = Layout.of(model), dict(model.state_dict())
    moved = {
        n: w + 1e-3 * torch.randn_like(w) if w.is_floating_point() else w for n, w in start.items()
    }
    fixed_point, plan = (
        FixedPoint(model, layout, 0),
        SumPlan(1, dict.fromkeys(range(options.sites), 1)),
    )
    seconds, sent = dict.fromkeys(plan.weights, 0.0), Counter[int]()

    with scratch() as folder:
        maskers = {k: Masker(folder / str(k), k, 3) for k in plan.weights}

        def ask(requests: Mapping[int, Request]) -> Iterator[tuple[int, str | Failure]]:
            for k, request in requests.items():
                started = time.process_time()
                answer = getattr(maskers[k], request.phase)(request).model_dump_json()
                seconds[k] += time.process_time() - started
                sent[k] += len(request.model_dump_json()) + len(answer)
                yield k, answer

        def train(requests: Mapping[int, Request]) -> Iterator[Update | Failure]:
            for k, request in requests.items():
                assert isinstance(request, AskMasked)
                started, update = time.process_time(), Update(k, moved, 1)
                share = maskers[k].plan(request, 1).share_of([k])
                summand = fixed_point.encode(Instruction(1, start), update, share, None)
                maskers[k].mask(request, summand)
                seconds[k] += time.process_time() - started
                sent[k] += len(request.model_dump_json()) + summand.nbytes
                masked = zip(MASKED, map(torch.from_numpy, summand.arrays), strict=True)
                yield replace(update, tensors={}, extras=dict(masked))

        total, began = SecureSum(plan, fixed_point), time.process_time()
        MaskedSum(total, Sites(ask, train)).run()
        server = time.process_time() - began - sum(seconds.values())
    mean = fixed_point.mean(start, total.total, 1)
    error = max(float((mean[name] - tensor).abs().max()) for name, tensor in moved.items())
    plain = bytes_in(Update(0, moved, 1), layout)
    print(
        f"A site takes at most {max(seconds.values()):.2f} s more, and the server {server:.2f} s."
    )
    print(f"A site's messages are {max(sent.values()) / plain:.4f} times its plain update.")
    print(f"The mean differs from the plain one by at most {error:.1e}.")
    print("The targets are 2 s for a site, and twice the bytes.")


if __name__ == "__main__":
    main()
