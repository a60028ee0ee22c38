"""The report's interactive tables and their charts, as Bokeh models."""

from typing import Any

import numpy as np
import pandas as pd
from bokeh import models
from bokeh.embed import json_item
from bokeh.plotting import figure
from jaxtyping import Float, Float32, Num

from _storm_common.report.content import Chart, Series, Table

_SEARCH_SCRIPT = """
const query = cb_obj.value_input.trim().toLowerCase();
filter.indices = [...source.data.c0.keys()].filter(
  row => columns.some(name => source.data[name][row].toLowerCase().includes(query)));
"""
_SELECT_SCRIPT = """
const [row] = source.selected.indices;
if (row === undefined) return;
heading.text = source.data.c0[row];
const item = source.data.item[row];
for (const [values, displayed] of series) {
  const count = displayed.data.x.length, data = {x: displayed.data.x};
  for (const [name, column] of Object.entries(values.data))
    data[name] = column.slice(item * count, (item + 1) * count);
  displayed.data = data;
}
"""
_CHART_GRID = {
    "display": "grid",
    "grid-template-columns": "repeat(auto-fit, minmax(min(100%, 340px), 1fr))",
}
_MAX_CHART_VALUE_COUNT = 1_200_000  # In one table. Each value takes about 2.5 bytes of the file.
_ROW_HEIGHT = 26
_VISIBLE_ROW_COUNT = 11


def serialize_table(table: Table) -> Any:
    """Return the Bokeh document of a table, its search field and its charts, as JSON values."""
    data = {f"c{index}": _encode_column(x) for index, (_, x) in enumerate(table.rows.items())}
    source = models.ColumnDataSource(data)
    row_filter = models.IndexFilter(None)
    search = models.TextInput(title="Search", placeholder=str(table.rows.iloc[0, 0]), width=260)
    text_columns = [name for name, values in data.items() if isinstance(values, list)]
    arguments = {"source": source, "filter": row_filter, "columns": text_columns}
    search.js_on_change("value_input", models.CustomJS(args=arguments, code=_SEARCH_SCRIPT))
    children = [search, _build_grid(table.rows, source, row_filter)]
    if table.charts:
        children += _build_linked_charts(table, source)
    return json_item(models.Column(children=children, sizing_mode="stretch_width", spacing=8))


def _encode_column(column: pd.Series) -> list[str] | Num[np.ndarray, " rows"]:
    if pd.api.types.is_bool_dtype(column):
        return ["yes" if value else "no" for value in column]
    if pd.api.types.is_integer_dtype(column):
        return column.to_numpy(np.int32)
    if pd.api.types.is_float_dtype(column):
        return column.to_numpy(np.float32)
    return ["" if pd.isna(value) else str(value) for value in column]


def _build_grid(
    rows: pd.DataFrame, source: models.ColumnDataSource, row_filter: models.IndexFilter
) -> models.DataTable:
    columns = []
    for field, (title, values) in zip(source.data, rows.items(), strict=True):
        if pd.api.types.is_float_dtype(values):
            formatter: models.CellFormatter = models.HTMLTemplateFormatter(
                template='<%- Number.isNaN(value) ? "" : Number(value.toPrecision(3)).toString()'
                '.replace("Infinity", "∞") %>'
            )
        else:
            formatter = models.StringFormatter()
        texts = [title] if pd.api.types.is_numeric_dtype(values) else [title, *values.unique()]
        width = int(np.clip(8 * max(len(str(text)) for text in texts) + 24, 90, 240))
        columns.append(
            models.TableColumn(field=field, title=str(title), formatter=formatter, width=width)
        )
    return models.DataTable(
        source=source,
        view=models.CDSView(filter=row_filter),
        columns=columns,
        index_position=None,
        reorderable=False,
        scroll_to_selection=False,
        autosize_mode="none",
        row_height=_ROW_HEIGHT,
        height=_ROW_HEIGHT * (min(len(rows), _VISIBLE_ROW_COUNT) + 2),
        sizing_mode="stretch_width",
    )


def _build_linked_charts(table: Table, source: models.ColumnDataSource) -> list[Any]:
    """Build the heading and the charts that follow the selected row of `source`."""
    assert table.item_index is not None
    source.data["item"] = table.item_index.astype(np.int32)
    source.selected.indices = [0]
    heading = models.Div(
        text=str(table.rows.iloc[0, 0]),
        render_as_text=True,
        disable_math=True,
        styles={"font-size": "1.1rem", "font-weight": "600"},
    )
    value_count = sum(series.value_count for chart in table.charts for series in chart.series)
    kept_fraction = min(1.0, _MAX_CHART_VALUE_COUNT / value_count)
    plots, series_sources = [_build_plot(chart) for chart in table.charts], []
    for plot, chart in zip(plots, table.charts, strict=True):
        for series in chart.series:
            series = series.subsample_points(kept_fraction)
            series_sources.append(_draw_series(plot, series, int(table.item_index[0])))
    arguments = {"source": source, "heading": heading, "series": series_sources}
    source.selected.js_on_change("indices", models.CustomJS(args=arguments, code=_SELECT_SCRIPT))
    return [heading, models.Row(children=plots, sizing_mode="stretch_width", styles=_CHART_GRID)]


def _build_plot(chart: Chart) -> figure:
    plot = figure(
        height=280,
        max_width=640,
        sizing_mode="stretch_width",
        x_axis_label=chart.x_label,
        y_axis_label=chart.y_label,
        toolbar_location=None,
        tools="",
        y_range=models.DataRange1d(start=0) if chart.starts_at_zero else models.DataRange1d(),
    )
    plot.axis.axis_label_text_font_style = "normal"
    return plot


def _draw_series(plot: figure, series: Series, first_item: int) -> list[models.ColumnDataSource]:
    """Draw one item. Return the source of all items' values, and the source that is displayed."""
    arrays = {"y": series.y}
    if series.interval is not None:
        arrays |= {"low": series.interval[0], "high": series.interval[1]}
    arrays = {name: _truncate_precision(values) for name, values in arrays.items()}
    all_items = models.ColumnDataSource({name: x.ravel() for name, x in arrays.items()})
    displayed = models.ColumnDataSource(
        {"x": series.x} | {name: values[first_item] for name, values in arrays.items()}
    )
    style: dict[str, Any] = {"source": displayed, "color": series.color}
    if series.is_line:
        plot.line("x", "y", line_width=2, **style)
        if series.interval is not None:
            plot.varea("x", "low", "high", alpha=0.15, **style)
    else:
        plot.scatter("x", "y", size=7, **style)
        if series.interval is not None:
            plot.segment("x", "low", "x", "high", **style)
    return [all_items, displayed]


def _truncate_precision(
    values: Float[np.ndarray, "items points"],
) -> Float32[np.ndarray, "items points"]:
    """Keep 8 bits of mantissa, which is below one pixel and halves the compressed size."""
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF8000).view(np.float32)
