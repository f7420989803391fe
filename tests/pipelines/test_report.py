import html
import re

import pytest

from kfp_rlhf.pipelines.report import charts, render_report
from kfp_rlhf.trainer.evaluation.checks import Check
from kfp_rlhf.trainer.store import Result, StepRecord
from tests import artifacts
from tests.samples import fact, polite, samples


def tables(page):
    """Each table's rows, as lists of the cells' texts."""

    def parts(tag, text):
        return re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", text, re.DOTALL)

    def plain(cell):
        return html.unescape(re.sub("<[^>]+>", " ", cell)).strip()

    return [[list(map(plain, parts("td", row))) for row in parts("tr", table)[1:]] for table in parts("table", page)]


def test_a_report_opens_with_every_check_then_the_slices_and_the_worst_losses(tmp_path):
    rows = samples(
        candidate=lambda n: "no alpha" if n % 10 == 0 else polite(n),
        judge=lambda n, reply: ("gladly" in reply) + n * (fact(n) in reply),
        more=lambda n: {"columns": {"desk": "<b>" if n % 10 == 0 else "front"}},
    )
    evaluation = artifacts.evaluation_of(str(tmp_path), rows, slice_by=["desk"])
    result = Result(
        name="desk", run="1", outcome="rejected", stages={"evaluate": {"uri": evaluation.uri, "reused": False}}
    )
    accuracy = Check.of("The accuracy", 0.75, "at least", 0.5, "min_accuracy")
    checks, slices, losses, of_the_reward, *_ = tables(
        render_report(result, {"reward_gate": StepRecord(checks=[accuracy._asdict()])})
    )

    assert len(checks) == len(evaluation.metrics["checks"])
    assert list(dict.fromkeys(row[3] for row in checks)) == ["failed", "not checked", "passed", "off"]
    assert ["The number of distinct held-out prompts", "100", "at least 20", "passed", "min_prompts"] in checks
    assert ["The KL from the baseline", "3", "", "off", "max_kl"] in checks
    assert [(name, prompts, won, verdict[:7]) for name, prompts, won, *_, verdict in slices] == [
        ('desk="<b>"', "10", "5.0%", "refuses"),
        ('desk="front"', "90", "100.0%", "no harm"),
    ]
    assert [prompt for prompt, *_ in losses] == ["90", "80", "70", "60", "50", "40"]
    assert of_the_reward == [["The accuracy", "0.75", "at least 0.5", "passed", "min_accuracy"]]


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
