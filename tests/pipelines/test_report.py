import pytest

from kfp_rlhf.pipelines.report import charts


def test_points_stand_where_their_ticks_say():
    chart = charts.chart("loss", "step", [(1, 4.0), (3, 2.0), (5, -1e-7)])
    xs, ys = ({label: place for place, label in ticks} for ticks in (chart.x_ticks, chart.y_ticks))
    assert list(ys) == ["0", "1", "2", "3", "4"]
    assert chart.points == [(xs["1"], ys["4"]), (xs["3"], ys["2"]), (xs["5"], ys["0"])]
    assert (xs["1"], xs["5"], ys["4"], ys["0"]) == (charts.LEFT, charts.RIGHT, charts.TOP, charts.BOTTOM)


@pytest.mark.parametrize("points", [[(1, 2.0)], [(1, 0.0), (2, 0.0)], [(step, 1e-6 * step) for step in range(10_000)]])
def test_one_point_a_flat_line_and_a_long_run_all_fit_the_frame(points):
    drawn = charts.chart("loss", "step", points).points
    assert 0 < len(drawn) <= 200
    assert all(charts.LEFT - 2 <= x <= charts.RIGHT + 2 and charts.TOP - 2 <= y <= charts.BOTTOM + 2 for x, y in drawn)
