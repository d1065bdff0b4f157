"""A step of the recipe `dolly`, beside a plain loop of transformers and peft.

    python -m benchmarks.instruction --root data/dolly

Each is a process of its own with one thread, and both take the same batches. Ours is a whole run of
one client, so its memory includes reading all the data, scoring and saving.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def ours(root: str, steps: int, folder: Path) -> float:
    import torch

    import flwr_baselines
    from clients import Client

    batches, loss = list[Any](), Client.loss

    def noting(client: Client, ctx: Any, batch: Any) -> Any:
        batches.append(
            {**batch.inputs, "shift_labels": batch.labels.where(batch.labels >= 0, -100)}
        )
        return loss(client, ctx, batch)

    Client.loss = noting  # type: ignore[method-assign, assignment]
    keys = {"data.root": root, "rounds": 1, "clients_per_round": 1, "client.max_steps": steps}
    keys |= {"task.max_new_tokens": 4, "runtime.device": "cpu"}
    lines: list[Any] = []
    flwr_baselines.run(
        "dolly", folder / "run", overrides=keys, progress=False, on_round=lines.append
    )
    torch.save(batches, folder / "batches.pt")
    return float(lines[0]["seconds"])


def plain(folder: Path) -> float:
    import peft
    import torch
    import transformers
    import yaml

    torch.set_num_threads(1)
    config = yaml.safe_load((folder / "run/config.yaml").read_bytes())
    name, rank = config["model"]["name"].removeprefix("hf:"), config["model"]["lora"]["rank"]
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=rank, lora_alpha=2 * rank)).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser, started = torch.optim.AdamW(trained, config["client"]["lr"]), time.perf_counter()
    for batch in torch.load(folder / "batches.pt"):
        model(**batch, labels=batch["shift_labels"], use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="data/dolly")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        who, folder = options.only[0], Path(options.only[1])
        seconds = ours(options.root, options.steps, folder) if who == "ours" else plain(folder)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps([seconds / options.steps, peak]))
        return
    with tempfile.TemporaryDirectory() as scratch:
        found = {}
        for who in ("ours", "plain"):
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", who, scratch]
            found[who] = json.loads(subprocess.check_output(command).splitlines()[-1])
            print(f"{who}: {found[who][0]:.2f} s a step, {found[who][1] / 1e9:.2f} GB at the peak")
    time_ratio, memory_ratio = (a / b for a, b in zip(found["ours"], found["plain"], strict=True))
    print(f"ours / plain: time {time_ratio:.2f}, memory {memory_ratio:.2f}")


if __name__ == "__main__":
    main()
