"""The table for a paper, with a row for each method and a column for each point of the grid."""

from flwr_baselines.reports.formats import Cells, plain, spread
from flwr_baselines.reports.naming import apart_from_the_method
from flwr_baselines.reports.significance import is_significant
from flwr_baselines.reports.table import PREFIXES, Record, Table
from flwr_baselines.reports.units import labelled, shown


def for_a_paper(table: Table) -> tuple[Cells, set[tuple[int, int]]]:
    """Return the cells, and the positions of the best cells in each column.

    Without a grid, there is a column for each score.
    """
    names, prefix = table.names, PREFIXES[table.options.at]
    has_grid = any(apart_from_the_method(group.point) for group in table.groups)
    scores = [table.lead] if has_grid else [table.lead, *table.further_scores]
    columns: dict[tuple[str, str], dict[str, Record]] = {}
    methods: dict[str, None] = {}
    for group, record in zip(table.groups, table.records, strict=True):
        methods[method := names.row(group, ["strategy"])] = None
        for score in scores:
            title = names.point(apart_from_the_method(group.point)) or labelled(score)
            columns.setdefault((title, score), {})[method] = record
    cells = [[labelled(table.lead) if has_grid else "method"], *([method] for method in methods)]
    best = set()
    for column, ((title, score), records) in enumerate(columns.items(), 1):
        cells[0].append(title)
        means = {}
        for row, method in enumerate(methods, 1):
            cells[row].append(spread(prefix + score)(record := records.get(method, {})))
            if score == table.lead:
                cells[row][-1] += "*" if is_significant(record) else ""
                cells[row][-1] += "†" if record.get("tuned_at_edge") else ""
            if (mean := record.get(f"{prefix}{score}_mean")) is not None:
                # Compare the rounded values, so that cells that look equal are a tie.
                means[row] = table.sign_of(score) * float(shown(score, mean))
        if len(means) > 1:
            best |= {(row, column) for row in means if means[row] == max(means.values())}
    return plain(cells), best
