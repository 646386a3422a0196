"""What a matplotlib figure shows, as data from which a client can draw it anew."""

import math
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

Chart = dict[str, object]
Value = float | str | None

MAX_POINTS = 100_000
UNIT = re.compile(r"\s(?:\((.+)\)|\[(.+)\])$")


def describe(figure: Any) -> Chart | None:
    charts = [of_axes(axes) for axes in figure.get_axes() if axes.get_label() != "<colorbar>"]
    if len(charts) <= 1:
        return next(iter(charts), None)
    return {"type": "superchart", "title": figure.texts[0].get_text() if figure.texts else None, "elements": charts}


def of_axes(axes: Any) -> Chart:
    from matplotlib.collections import PathCollection
    from matplotlib.container import BarContainer
    from matplotlib.patches import Wedge
    from numpy import ma

    wedges = [patch for patch in axes.patches if isinstance(patch, Wedge)]
    bars = [container for container in axes.containers if isinstance(container, BarContainer)]
    groups = [collection for collection in axes.collections if isinstance(collection, PathCollection)]
    dots = [(group.get_label(), ma.filled(group.get_offsets(), math.nan)) for group in groups]
    lines = [(line.get_label(), line.get_xydata()) for line in axes.lines if line.get_transform() == axes.transData]
    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    if axes.name != "rectilinear" or sum(len(points) for _, points in dots + lines) > MAX_POINTS:
        return chart
    if wedges:
        return chart | {"type": "pie", "elements": [slice_of(wedge) for wedge in wedges]}
    chart |= labels("x", axes.xaxis) | labels("y", axes.yaxis)
    if bars:
        return chart | {"type": "bar", "elements": [bar for n, of in enumerate(bars) for bar in bars_of(axes, of, n)]}
    if boxes := boxes_of(axes):
        return chart | {"type": "box_and_whisker", "elements": boxes}
    if not dots and not lines:
        return chart
    elements = [
        {
            "label": name(label, f"{'Group' if dots else 'Line'} {n}"),
            "points": list(zip(values(axes.xaxis, points[:, 0]), values(axes.yaxis, points[:, 1]))),
        }
        for n, (label, points) in enumerate(dots or lines)
    ]
    chart |= ticks("x", axes.xaxis) | ticks("y", axes.yaxis)
    return chart | {"type": "scatter" if dots else "line", "elements": elements}


def name(label: str | None, otherwise: str) -> str:
    return label if label and not label.startswith("_") else otherwise


def number(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def labels(prefix: str, axis: Any) -> Chart:
    label = axis.get_label().get_text()
    unit = UNIT.search(label)
    return {f"{prefix}_label": label or None, f"{prefix}_unit": unit and (unit[1] or unit[2])}


def scale(axis: Any) -> str:
    converter = type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__
    if "Date" in converter or "Period" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def values(axis: Any, positions: Iterable[Any]) -> list[Value]:
    from matplotlib.dates import num2date

    numbers = [number(position) for position in positions]
    if scale(axis) == "categorical":
        shown = dict(zip(axis.get_ticklocs(), tick_labels(axis)))
        return [shown.get(at, at) for at in numbers]
    if scale(axis) != "datetime":
        return list(numbers)
    # pandas counts periods where matplotlib counts days.
    if frequency := getattr(axis, "freq", None) or getattr(axis.axes, "freq", None):
        from pandas import Period

        periods = [None if at is None else Period(ordinal=int(at), freq=frequency) for at in numbers]
        return [period and period.start_time.isoformat() for period in periods]
    return [None if at is None else num2date(at).replace(tzinfo=None).isoformat() for at in numbers]


def tick_labels(axis: Any) -> list[str]:
    return list(axis.get_major_formatter().format_ticks(axis.get_ticklocs()))


def ticks(prefix: str, axis: Any) -> Chart:
    return {
        f"{prefix}_scale": scale(axis),
        f"{prefix}_ticks": values(axis, axis.get_ticklocs()),
        f"{prefix}_tick_labels": tick_labels(axis),
    }


def namer(axis: Any) -> list[tuple[float, str]]:
    """The labels of an axis's ticks, if they name what stands at them."""
    is_chosen = scale(axis) == "categorical" or type(axis.get_major_locator()).__name__ == "FixedLocator"
    return list(zip(axis.get_ticklocs(), tick_labels(axis))) if is_chosen else []


def label_at(axis: Any, names: list[tuple[float, str]], position: float) -> str:
    if names:
        return min(names, key=lambda tick: abs(tick[0] - position))[1]
    [value] = values(axis, [position])
    return f"{value:g}" if isinstance(value, float) else str(value)


def slice_of(wedge: Any) -> Chart:
    return {"label": wedge.get_label(), "angle": number(abs(wedge.theta2 - wedge.theta1)), "radius": number(wedge.r)}


def bars_of(axes: Any, container: Any, index: int) -> list[Chart]:
    lies = container.orientation == "horizontal"
    axis = axes.yaxis if lies else axes.xaxis
    names = namer(axis)
    return [
        {
            "label": label_at(axis, names, bar.get_bbox().get_points().mean(axis=0)[int(lies)]),
            "group": name(container.get_label(), f"Group {index}"),
            "value": number(bar.get_width() if lies else bar.get_height()),
        }
        for bar in container
    ]


def boxes_of(axes: Any) -> list[Chart]:
    """`boxplot` leaves no mark of its own. It draws a box, two whiskers, two caps, a median and the outliers."""
    lines = [line for line in axes.lines if line.get_label().startswith("_")]
    boxes: list[Chart] = []
    for n, (low, high) in enumerate(pairwise(line.get_xydata() for line in lines)):
        rest = [line.get_xydata() for line in lines[n + 2:n + 5]]
        if len(rest) < 3 or any(len(points) != 2 for points in (low, high, *rest)):
            continue
        for across, along in ((0, 1), (1, 0)):
            position = low[0][across]
            are_whiskers = all(point[across] == position for point in (*low, *high))
            caps = [(cap[0][along], cap[1][along]) for cap in rest[:2]]
            if not are_whiskers or caps != [(low[1][along],) * 2, (high[1][along],) * 2]:
                continue
            markers = [line for line in lines[n + 5:n + 7] if line.get_linestyle() == "None"]
            outliers = [line for line in markers if line.get_marker() != "^"][:1]
            axis = (axes.xaxis, axes.yaxis)[across]
            boxes.append(
                {
                    "label": label_at(axis, namer(axis), position),
                    "min": number(low[1][along]),
                    "first_quartile": number(low[0][along]),
                    "median": number(rest[2][0][along]),
                    "third_quartile": number(high[0][along]),
                    "max": number(high[1][along]),
                    "outliers": [number(point[along]) for line in outliers for point in line.get_xydata()],
                }
            )
            break
    return boxes
