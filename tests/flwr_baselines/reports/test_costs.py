"""Reports against cost, and the paper's table, from metrics that are written here."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny
from matplotlib.figure import Figure

import flwr_baselines
from flwr_baselines import InputError, cli

RATES = [0.01, 0.1, 1]
# The accuracies of the two rounds, and the simulated seconds of each.
CURVES = {"slow": ([0.2, 0.5], 10), "quick": ([0.4, 0.6], 1)}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Real runs, whose scores and costs are then replaced by round numbers."""
    out = tmp_path_factory.mktemp("costs") / "out"
    base = tiny.CONFIG | {"rounds": 2, "evaluation": {"every": 1}, "client.max_steps": 1}
    sweep = {"base": base, "seeds": [0, 1], "grid": {"client.lr": RATES}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flwr_baselines.reports.write.draw_all", lambda *_: [])
        for name in ("draw_curves", "draw_partition"):
            patch.setattr(f"flwr_baselines.training.run.{name}", lambda *a, **k: None)
        flwr_baselines.sweep(sweep | {"variants": dict.fromkeys(CURVES)}, out, progress=False)
    for run in out.glob("*,seed=*"):
        name, rate, seed = re.match(r"(\w+),client.lr=(.*),seed=(\d)", run.name).groups()
        (scores, seconds), lines = CURVES[name], tiny.lines(run)
        for number, (line, score) in enumerate(zip(lines, scores, strict=True), 1):
            score += 0.02 * int(seed) + 0.3 * (name == "slow" and rate == "1")
            line |= {"test_accuracy": score, "clock": number * seconds, "epsilon": number / seconds}
            line |= {"bytes_up": 10**6, "bytes_down": 2 * 10**6, "drift": number * 7.0}
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        summary = json.loads((run / "summary.json").read_text())
        (run / "summary.json").write_text(json.dumps(summary | {"test_accuracy": score}))
    return out


@pytest.fixture
def drawn(monkeypatch):
    """The figures in the order of their drawing, laid out but not rendered."""
    figures = {}
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *_, **__: figures.setdefault(id(self), self)
    )
    return figures.values()


@pytest.mark.parametrize(
    ("x", "slow", "quick", "across"),
    [
        ("rounds", 2, 1, [1, 2]),
        ("clock", 20, 1, [10, 20]),
        ("bytes", 6e6, 3e6, [3, 6]),
        ("epsilon", 0.2, 1, [0.1, 0.2]),
    ],
)
def test_curves_and_targets_go_by_the_cost(swept, drawn, x, slow, quick, across):
    records = flwr_baselines.report(swept, "report", x=x, target=0.4, progress=False)
    assert [record[f"{x}_to_target"] for record in records[:2]] == [slow, quick]
    assert records[1]["speed_up"] == pytest.approx(slow / quick)
    line = next(iter(drawn)).axes[0].lines[0]
    assert line.get_xdata().tolist() == across and line.get_ydata() == pytest.approx([21, 51])


def test_figures_have_no_hole_take_new_names_and_say_whose_they_are(swept, drawn):
    options = ["--label", "client.lr:η", "--label", "client.lr=1:wild", "--label", "slow:Ours"]
    assert not cli._exit_status(["report", str(swept), "--out", "r", "--column", "drift", *options])
    curves, against, partition, clients, *_ = drawn
    assert [axes.get_title() for axes in curves.axes] == ["η = 0.01", "η = 0.1", "wild"]
    assert curves.axes[0].get_gridspec().get_geometry() == (1, 3)
    ours = against.axes[0].lines[0]
    assert ours.get_xdata().tolist() == RATES and ours.get_ydata() == pytest.approx([51, 51, 81])
    assert [tick.get_text() for tick in against.axes[0].get_xticklabels()] == [
        "0.01",
        "0.1",
        "wild",
    ]
    assert partition.get_suptitle() == clients.get_suptitle() == "Ours η = 0.01, seed 0"
    heading, _, row, *_ = (x.split(" | ") for x in Path("r/results.md").read_text().splitlines())
    assert row[heading.index("drift, last")] == "14"


def test_the_papers_table_has_methods_down_and_the_best_in_bold_and_compiles(swept):
    table = tex(swept)
    rows = [x for x in table.splitlines() if x.endswith(r"\\")]
    assert [row.replace(r" $\pm$ 1.4", "").removesuffix(r" \\").split(" & ") for row in rows] == [
        [r"test accuracy (\%)", "lr = 0.01", "lr = 0.1", "lr = 1"],
        ["slow", "51.0", "51.0", r"\textbf{81.0}"],
        ["quick", r"\textbf{61.0{*}}", r"\textbf{61.0{*}}", "61.0{*}"],
    ]
    assert table.count(r"$\pm$ 1.4") == 6
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex on the PATH")
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(rf"{start}\input{{report/results.tex}}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)


def tex(swept):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flwr_baselines.reports.write.draw_all", lambda *_: [])
        flwr_baselines.report(swept, "report", progress=False)
    return Path("report/results.tex").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "clock"}, "no run has clock, which comes with a system section"),
        ({"columns": ["train_los"]}, "no run has train_los; did you mean train_loss"),
        ({"score": "attack_success"}, "no run has attack_success"),
    ],
)
def test_what_no_run_has_is_refused(options, message):
    tiny.run("out", {"rounds": 1})
    with pytest.raises(InputError, match=message):
        flwr_baselines.report("out", "report", **options)
    assert not Path("report").exists()
