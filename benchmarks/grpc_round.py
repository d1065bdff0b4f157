"""A ResNet-18 round over gRPC with two clients that echo the weights: ours against Flower's own."""

import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.watch import ROOT, quiet_environment, scratch
from clients import Client, Context

CLIENTS, ROUNDS, WARM_UP, REPEATS = 2, 12, 2, 3


class Echo(Client):
    """Still loads the weights into its model and reads them back, which Flower's echo skips."""

    def train(self, ctx: Context) -> None:
        pass


def stock_server(address: str) -> None:
    import flwr

    from flwr_baselines.models.resnet import resnet18

    arrays = [tensor.numpy() for tensor in resnet18(10, 3, (32, 32)).state_dict().values()]

    class Timed(flwr.server.strategy.FedAvg):
        def evaluate(self, server_round: int, parameters: Any) -> None:
            print(f"round {server_round}", flush=True)

    strategy = Timed(
        fraction_evaluate=0, initial_parameters=flwr.common.ndarrays_to_parameters(arrays)
    )
    flwr.server.start_server(
        server_address=address, strategy=strategy, config=flwr.server.ServerConfig(ROUNDS)
    )


def stock_client(address: str) -> None:
    import flwr

    class StockEcho(flwr.client.NumPyClient):
        def fit(self, parameters: Any, config: Any) -> Any:
            return parameters, 1, {}

    flwr.client.start_client(server_address=address, client=StockEcho().to_client(), insecure=True)


def our_server(address: str, config: str) -> None:
    from flwr_baselines import load_config
    from flwr_baselines.deployment.commands import serve
    from flwr_baselines.deployment.security import Endpoint
    from flwr_baselines.storage.folder import RunFolder
    from flwr_baselines.training.run import Request

    def note(line: dict[str, Any]) -> None:
        print(f"round {line['round']}", flush=True)

    folder = RunFolder.fresh("run", Path(config).parent)
    serve(
        Request(load_config(config), folder, progress=False, on_round=note), Endpoint(address, True)
    )


def seconds_per_round(ours: bool, config: Path) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    address, itself = f"{host}:{port}", [sys.executable, "-m", "benchmarks.grpc_round"]
    server = (
        [*itself, "our_server", address, str(config)]
        if ours
        else [*itself, "stock_server", address]
    )
    client = [sys.executable, "run.py", "client", str(config), "--address", address, "--id"]
    with quiet_environment() as environment:
        options: Any = {"cwd": ROOT, "env": environment, "stderr": subprocess.DEVNULL, "text": True}
        processes = [subprocess.Popen(server, stdout=subprocess.PIPE, **options)]
        try:
            # Flower's client gives up if the server is not there yet.
            while processes[0].poll() is None and not _listens(host, port):
                time.sleep(0.1)
            for k in range(CLIENTS):
                command = [*client, str(k)] if ours else [*itself, "stock_client", address]
                processes.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, **options))
            ends = {line.strip(): time.perf_counter() for line in processes[0].stdout or []}
        finally:
            for process in processes:
                process.kill()
                process.wait()
    # Our last round is followed by an evaluation.
    return (ends[f"round {ROUNDS - 1}"] - ends[f"round {WARM_UP}"]) / (ROUNDS - 1 - WARM_UP)


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def main() -> None:
    with scratch() as folder:
        np.savez(
            folder / "d.npz",
            x_train=np.zeros((20, 32, 32, 3), np.uint8),
            y_train=np.arange(20) % 10,
        )
        (config := folder / "c.yaml").write_text(
            f"{{rounds: {ROUNDS}, clients_per_round: {CLIENTS}, data: {{name: npz, root: d.npz}}, "
            f"partition: {{clients: {CLIENTS}, holdout: 0}}, evaluation: {{every: 0}}, "
            "client: 'benchmarks.grpc_round:Echo', runtime: {device: cpu}}"
        )
        pairs = [
            [seconds_per_round(ours, config) for ours in (True, False)] for _ in range(REPEATS)
        ]
    ours, stock = zip(*pairs, strict=True)
    for name, times in (("ours", ours), ("Flower", stock)):
        print(f"{name}: {median(times):.2f} s a round ({min(times):.2f}–{max(times):.2f})")
    print(f"ours ÷ Flower: {median(ours) / median(stock):.2f}")


if __name__ == "__main__":
    globals()[sys.argv[1] if sys.argv[1:] else "main"](*sys.argv[2:])
