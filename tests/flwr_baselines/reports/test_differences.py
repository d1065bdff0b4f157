"""Which differences are real, what each site has scored, and figures for a paper."""

import csv
import json
import math
import shutil
from pathlib import Path

import made_up
import numpy as np
import pytest
import tiny
from matplotlib.figure import Figure
from PIL import Image
from processes import command
from scipy import integrate, optimize

import flwr_baselines
from flwr_baselines import InputError
from flwr_baselines.reports.significance import compare

SEEDS = [0, 1, 2, 3]


def beyond(t, freedom):
    """Both tails of Student's distribution, from its density."""
    scale = math.gamma((freedom + 1) / 2) / math.gamma(freedom / 2) / math.sqrt(freedom * math.pi)
    density = lambda x: scale * (1 + x * x / freedom) ** (-(freedom + 1) / 2)  # noqa: E731
    return 2 * integrate.quad(density, abs(t), np.inf)[0]


def by_hand(rows, baseline):
    """Holm's p is the largest Bonferroni bound over the families that hold the row's own."""
    found = []
    for row in rows:
        d = np.array(row) - baseline
        error, freedom = d.std(ddof=1) / math.sqrt(len(d)), len(d) - 1
        reach = error * optimize.brentq(lambda t, n=freedom: beyond(t, n) - 0.05, 1, 20)
        p = beyond(d.mean() / error, freedom) if error else 1.0
        found.append([d.mean(), d.mean() - reach, d.mean() + reach, p])
    plain = [each[3] for each in found]
    bounds = {p: p * sum(other >= p for other in plain) for p in plain}
    return [[*e[:3], min(max(b for p, b in bounds.items() if p <= e[3]), 1)] for e in found]


def table(folder, name="results.csv"):
    with Path(folder, name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("differences")
    rows = [row | {"site": f"={row['site']}"} for row in made_up.patients(150)]
    data = {"name": "table", "target": "level", "owner": "site"}
    data["root"] = made_up.write(folder / "t.csv", rows, made_up.TASKS["regression"][1])
    base = {"data": data, "model": "linear", "rounds": 2, "clients_per_round": 2}
    rates = {"base": 0.02, "same": 0.02, "faster": 0.15, "a $1 and $2 rate": 0.021}
    variants = {name: {"client.lr": rate} for name, rate in rates.items()}
    sweep = {"base": base | {"runtime": "local"}, "seeds": SEEDS, "variants": variants}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("draw_curves", "draw_partition"):
            patch.setattr(f"flwr_baselines.training.run.{name}", lambda *a, **k: None)
        flwr_baselines.sweep(sweep, folder / "out", progress=False)
    return folder / "out"


def runs_of(swept):
    rows = json.loads((swept / "sweep.json").read_text())["rows"]
    return [[swept / name for name in row["candidates"][0]["runs"].values()] for row in rows]


@pytest.fixture
def drawn(monkeypatch):
    """The figures by their first axes' labels. They are laid out, but not saved."""
    figures = []

    def keep(figure, buffer, format):
        if format == "png":
            figure.draw_without_rendering()
            figures.append(figure)

    monkeypatch.setattr(Figure, "savefig", keep)
    return figures


def test_p_values_and_intervals_equal_a_calculation_by_hand(swept):
    baseline, *others = ([tiny.summary(run)["test_r2"] for run in row] for row in runs_of(swept))
    first, *rest = table(swept)
    names = ("difference", "difference_low", "difference_high", "p_value")
    found = [[float(row[name]) for name in names] for row in rest]
    np.testing.assert_allclose(found, by_hand(others, baseline), rtol=1e-6, atol=1e-12)
    assert not any(first[name] for name in names) and found[0] == [0, 0, 0, 1]
    marked = [each[3] < 0.05 for each in found]
    markdown, latex = ((swept / f"results.{end}").read_text() for end in ("md", "tex"))
    assert ["\\*" in line for line in markdown.splitlines()[3:6]] == marked and any(marked)
    assert ["{*}" in line for line in latex.splitlines() if "pm" in line][1:] == marked


def test_holms_correction_on_random_rows_and_too_few_seeds():
    rng = np.random.default_rng(0)
    baseline = rng.normal(size=5)
    rows = [baseline + rng.normal(shift, 0.3, 5) for shift in (0, 0.2, 0.4, 0.45, 0.9, -2)]
    found = compare([dict(enumerate(row)) for row in rows], dict(enumerate(baseline)))
    np.testing.assert_allclose([list(e.values()) for e in found], by_hand(rows, baseline), 1e-6)
    one, none = compare([{0: 0.75, 7: 0.1}, {9: 0.5}], {0: 0.5, 1: 0.6})
    assert list(one.values()) == [0.25, None, None, None] and set(none.values()) == {None}


def test_each_site_is_named_with_its_scores_and_the_name_stays_text(swept):
    runs, record = runs_of(swept)[0], table(swept)[0]
    each = [[line["test_r2"] for line in tiny.lines(run, "clients.jsonl")] for run in runs]
    assert float(record["worst_client_r2_mean"]) == pytest.approx(np.min(each, 1).mean())
    assert float(record["client_spread_r2_mean"]) == pytest.approx(np.std(each, 1, ddof=1).mean())
    rows = table(swept, "clients.csv")
    assert [row["name"] for row in rows[:3]] == [f"'={site}" for site in made_up.SITES]
    assert [float(row["test_r2"]) for row in rows[:3]] == each[0] and len(rows) == 4 * 4 * 3
    assert "<td>=north</td>" in (swept / "report.html").read_text()


def test_size_limits_highlight_and_mathematics(swept, drawn):
    looks = {"size": "3.5x2.5", "xlim": (1, 3), "ylim": "-1,1", "highlight": "FASTER"}
    labels = {"faster": r"$\alpha^2$ at \$5"}
    flwr_baselines.report(swept, "out", labels=labels, math=True, progress=False, **looks)
    curves = drawn[0]
    (axes,) = curves.axes
    assert (*curves.get_size_inches(), *axes.get_xlim(), *axes.get_ylim()) == (
        3.5,
        2.5,
        1,
        3,
        -1,
        1,
    )
    widths = [line.get_linewidth() for line in axes.lines]
    assert widths[2] > 2 * max(widths[:2])
    texts = curves.legends[0].get_texts()
    assert [text._preprocess_math(text.get_text()) for text in texts[2:]] == [
        (labels["faster"], True),
        ("a $1 and $2 rate", False),
    ]
    latex = Path("out/results.tex").read_text()
    assert r"$\alpha^2$ at \$5 &" in latex and r"a \$1 and \$2 rate &" in latex
    for bad in (r"$\input{secret}$", "$a", "$a%$"):
        with pytest.raises(InputError, match="is no mathematics"):
            flwr_baselines.report(swept, "bad", labels={"same": bad}, math=True)
    for options in ({"size": "3"}, {"size": (0, 2)}, {"ylim": "2,1"}, {"highlight": "nobody"}):
        with pytest.raises(InputError, match=f"{next(iter(options))}: "):
            flwr_baselines.report(swept, "bad", **options)
    assert not Path("bad").exists()


def test_many_methods_are_ranked(swept, drawn):
    for row, runs in enumerate(runs_of(swept)[:3] * 4):
        shutil.copytree(runs[row // 3], f"runs/{row:02d}")
        config = Path(f"runs/{row:02d}/config.yaml")
        config.write_text(config.read_text().replace("epochs: 1", f"epochs: {row + 1}"))
    records = flwr_baselines.report("runs", "out", x="bytes", progress=False)
    ranking, curves = drawn[:2]
    names = [label.get_text() for label in ranking.axes[0].get_yticklabels()]
    assert names == [r["variant"] for r in sorted(records, key=lambda r: r["test_r2_mean"])]
    assert curves.legends[0].get_texts()[-1].get_text() == "6 others"


def test_the_report_gives_the_largest_epsilon(swept, drawn):
    for run, spent in zip(runs_of(swept)[0], (9.8, 13.4, 10.2), strict=False):
        metrics = Path(shutil.copytree(run, f"runs/{run.name}"), "metrics.jsonl")
        lines = [json.dumps(line | {"epsilon": spent}) for line in tiny.lines(run)]
        metrics.write_text("\n".join([*lines, ""]))
    (record,) = flwr_baselines.report("runs", "out", progress=False)
    assert record["epsilon_max"] == 13.4 and "| 13.40 |" in Path("out/results.md").read_text()


def test_ditto_is_tuned_by_its_personal_score_and_an_edge_is_marked(caplog, drawn):
    base = made_up.config("regression", {"strategy": "ditto", "model": "linear"})
    sweep = {"base": base, "tune": {"strategy.lam": [15.0, 5.0, 0.01]}}
    (record,) = flwr_baselines.sweep(sweep, "out", progress=False)
    tried = [tiny.summary(run) for run in sorted(Path("out").glob("base*"))]
    assert len({summary["val_r2"] for summary in tried}) == 1
    assert record["personal_val_r2_mean"] == max(summary["personal_val_r2"] for summary in tried)
    assert record["strategy.lam"] == 0.01 and record["tuned_at_edge"] == "strategy.lam"
    assert "In 1 of 1 tuned rows" in caplog.text and "†" in Path("out/results.md").read_text()


def test_two_shards_halve_a_search_and_finish_it_together(drawn):
    sweep = {"base": made_up.config("regression"), "seeds": [0, 1], "tune_seeds": [0]}
    sweep["tune"] = {"client.lr": [0.001, 0.003, 0.01, 0.03]}
    flwr_baselines.sweep(sweep, "out", shard=(1, 2), progress=False)
    assert len(list(Path("out").glob("*/summary.json"))) == 2
    (record,) = flwr_baselines.sweep(sweep, "out", shard=(2, 2), progress=False)
    assert len(list(Path("out").glob("*/summary.json"))) == 5 and record["status"] == "finished"


def test_a_grid_over_unseen_sites_leads_with_their_score():
    base = made_up.config("classification", {"rounds": 1})
    sweep = {"base": base, "grid": {"partition.unseen": made_up.SITES}}
    records = flwr_baselines.sweep(sweep, "out", progress=False)
    assert [record["target"] for record in records] == [r["unseen_accuracy_mean"] for r in records]
    assert "north (unseen)" in Path("out/report.html").read_text()
    assert Image.open("out/figures/sites-2.png").width > 500


def test_help_has_plain_brackets():
    text = command("report", "--help").stdout
    assert "[required]" in text and "\\[" not in text


def test_a_users_own_clients_csv_is_not_overwritten(swept):
    made_up.write("out/clients.csv", [{"name": "mine"}])
    with pytest.raises(InputError, match=r"clients\.csv exists"):
        flwr_baselines.report(swept, "out")
