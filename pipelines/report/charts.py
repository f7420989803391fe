"""The geometry of the report's charts. The page's template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT = 320, 180
LEFT, RIGHT, TOP, BOTTOM = 44, 308, 10, 156
_MOST_POINTS = 200

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    points: list[Point]  # In the SVG's own units, like the ticks' places.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    guide: list[Point]  # A dashed line to compare with.


def chart(title: str, x_label: str, points: Sequence[Point], guide: Sequence[Point] = ()) -> Chart:
    """A long series is drawn as the means of its stretches."""
    size = math.ceil(len(points) / _MOST_POINTS)
    stretches = [points[start : start + size] for start in range(0, len(points), size)]
    means = [(fmean(x for x, _ in stretch), fmean(y for _, y in stretch)) for stretch in stretches]
    xs, ys = (_ticks(values) for values in zip(*means, *guide, strict=True))
    if all(float(x).is_integer() for x, _ in points):
        xs = [x for x in xs if x.is_integer() or x in (xs[0], xs[-1])]

    def place(x: float, y: float) -> Point:
        across, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        return round(LEFT + across * (RIGHT - LEFT), 1), round(BOTTOM - up * (BOTTOM - TOP), 1)

    return Chart(
        title,
        x_label,
        points=[place(*point) for point in means],
        x_ticks=[(place(x, ys[0])[0], f"{x:g}") for x in xs],
        y_ticks=[(place(xs[0], y)[1], f"{y:g}") for y in ys],
        guide=[place(*point) for point in guide],
    )


def _ticks(values: Sequence[float]) -> list[float]:
    """Up to seven round numbers that span the values."""
    low, high = min(values), max(values)
    if math.isclose(low, high, abs_tol=1e-9):
        low, high = low - 1, high + 1
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return [round(n * step, 12) for n in range(math.floor(low / step + 0.02), math.ceil(high / step - 0.02) + 1)]
