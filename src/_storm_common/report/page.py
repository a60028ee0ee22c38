"""Render a report as one HTML file."""

from collections.abc import Sequence
from pathlib import Path

from bokeh.resources import Resources
from jinja2 import Environment, PackageLoader, StrictUndefined

from _storm_common.errors import InputError
from _storm_common.paths import PathLike, stage_file
from _storm_common.report.content import Report, Table
from _storm_common.report.tables import serialize_table

_PRINTED_ROW_COUNT = 20


def write_page(title: str, parts: Sequence[Report], path: PathLike) -> None:
    """Write one page to `path`, completely or not at all. Tables without rows are omitted."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise InputError(f"Expected path to be an .html file in an existing directory; got {path}.")
    report = _join_reports(parts)
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {}  # Bokeh needs its keys unsorted.
    libraries = Resources(
        "inline", components=["bokeh", "bokeh-widgets", "bokeh-tables"], log_level="error"
    )
    tables = [table for table in report.tables if len(table.rows)]
    page = environment.get_template("page.html").render(
        title=title,
        report=report,
        tables=[(table, serialize_table(table), _build_legend(table)) for table in tables],
        libraries=libraries.render_js(),
        printed_row_count=_PRINTED_ROW_COUNT,
    )
    with stage_file(path) as staged_path:
        staged_path.write_text(page, encoding="utf-8")


def _join_reports(parts: Sequence[Report]) -> Report:
    return Report(
        findings=[finding for part in parts for finding in part.findings],
        warnings=list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
        figures=[figure for part in parts for figure in part.figures],
        tables=[table for part in parts for table in part.tables],
        methods=" ".join(part.methods for part in parts),
        options={name: x for part in parts for name, x in part.options.items() if x is not None},
    )


def _build_legend(table: Table) -> dict[str, tuple[str, bool]]:
    """Map the label of each series in the table's charts to its color and mark."""
    return {
        series.label: (series.color, series.is_line)
        for chart in table.charts
        for series in chart.series
    }
