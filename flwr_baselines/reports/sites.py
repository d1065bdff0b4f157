"""Each client's own scores in a report."""

from statistics import stdev
from typing import Any

from flwr_baselines.reports.collect import Group, Run
from flwr_baselines.reports.units import labelled, shown
from flwr_baselines.storage.spreadsheets import csv_lines

Row = dict[str, Any]

MOST_SHOWN = 30
_SCORED = ("test_", "unseen_", "val_")


def client_rows(run: Run) -> list[Row]:
    """The name, size, scores and ε of each client, the unseen ones too."""
    rows, run_epsilon = [], run.latest("epsilon")
    for line in run.client_lines:
        row = {"client": line["client"], "name": line.get("name")}
        row["size"] = line.get("size", sum(line.get("train", ())))
        if examples := sum(line.get("examples", ())):
            row["val_examples"] = examples
            if "val_accuracy" in _last_scores(run):
                row["val_accuracy"] = sum(line["correct"]) / examples
            row |= {"val_loss": line["loss"]} if "loss" in line else {}
        row |= {name: value for name, value in line.items() if name.startswith(_SCORED)}
        if run_epsilon is not None and line["client"] is not None:
            row["epsilon"] = line.get("epsilon", run_epsilon)
        rows.append(row)
    return rows


def _last_scores(run: Run) -> set[str]:
    return {name.removeprefix("personal_") for line in run.evaluations[-1:] for name in line}


def called(row: Row) -> str:
    name = f"client {row['client']}" if row["name"] is None else str(row["name"])
    return name if row["client"] is not None else f"{name} (unseen)"


def score_of(row: Row, score: str) -> float | None:
    """A client's score on its test data, or on all its examples if the client is unseen."""
    found: float | None = row.get(f"test_{score}", row.get(f"unseen_{score}"))
    return found


def _test_scores(run: Run, score: str) -> list[float]:
    return [line[f"test_{score}"] for line in run.clients if line.get(f"test_{score}") is not None]


def spread_over_clients(run: Run, score: str) -> float | None:
    """The sample standard deviation of the clients' test scores, with each client counted once."""
    return stdev(found) if len(found := _test_scores(run, score)) > 1 else None


def worst_client(run: Run, score: str) -> float | None:
    sign = run.main_score[1]
    return min(_test_scores(run, score), key=lambda value: sign * value, default=None)


def has_sites(run: Run) -> bool:
    """Whether a run gets a table of clients: it was deployed, or they have names or test scores."""
    told = (name for line in run.client_lines for name in line)
    return run.folder.sites_file.exists() or any(name in ("name", "test_examples") for name in told)


def for_people(run: Run) -> list[list[str]]:
    """The heading, then a row for each client. With many clients, only the worst are shown.

    An unseen client's scores on all its examples appear in the test columns.
    """
    main, sign = run.main_score
    rows = [{k.replace("unseen_", "test_"): v for k, v in row.items()} for row in client_rows(run)]
    if len(rows) > MOST_SHOWN:
        scored = [row for row in rows if score_of(row, main) is not None]
        rows = (
            sorted(scored, key=lambda row: sign * (score_of(row, main) or 0))[:MOST_SHOWN] or rows
        )
    names = dict.fromkeys(name for row in rows for name in row if name not in ("client", "name"))
    columns = [name for name in names if not name.endswith("_loss") or main == "loss"]
    headings = {"size": "training examples", "epsilon": "ε"}

    def cell(row: Row, name: str) -> str:
        if (value := row.get(name)) is None:
            return "–"
        return f"{value:,}" if name.endswith(("size", "_examples")) else shown(name, value)

    heading = ["client", *(headings.get(name) or labelled(name) for name in columns)]
    return [
        heading,
        *([called(r), *(cell(r, name) for name in columns)] for r in rows[:MOST_SHOWN]),
    ]


def to_csv(groups: list[Group]) -> str:
    """One line for each client of each run that `has_sites`. Empty if none has."""
    rows = [
        {"variant": group.variant, **group.point, "seed": run.config.seed, **row}
        for group in groups
        for run in filter(has_sites, group.counted)
        for row in client_rows(run)
    ]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return csv_lines([keys, *([row.get(key) for key in keys] for row in rows)]) if rows else ""
