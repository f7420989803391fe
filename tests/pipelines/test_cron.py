from datetime import UTC, datetime, timedelta, timezone

import pytest

from kfp_rlhf.pipelines.backends.cron import Cron
from kfp_rlhf.trainer.errors import InputError


@pytest.mark.parametrize(
    ("typed", "fields"),
    [
        ("0 3 * * 1", "0 3 * * 1"),
        ("  */15  9-17 * JAN-Jun,dec Mon-Fri ", "*/15 9-17 * jan-jun,dec mon-fri"),
        ("0 3 * * 7", "0 3 * * 0"),
        ("0 3 * * 5-7", "0 3 * * 0,5,6"),
        ("0 3 * * 1-7/3", "0 3 * * 0,1,4"),
        ("0 3 * * sat-sun", "0 3 * * 0,6"),
        ("0 3 * * sun-sun", "0 3 * * sun-sun"),
        ("0 3 */2 * *", "0 3 */2 * *"),
        ("0 3 */1 * 1", "0 3 * * 1"),
        ("0 3 1,15 * 1", "0 3 1,15 * 1"),
        ("0 3 29 2 *", "0 3 29 2 *"),
        ("@weekly", "0 0 * * 0"),
    ],
)
def test_argo_gets_five_fields_and_kfp_the_seconds_too(typed, fields):
    cron = Cron.parse(typed)
    assert (cron.fields, cron.for_kfp()) == (fields, f"0 {fields}")
    assert Cron.from_kfp(cron.for_kfp()) == cron


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("0 0 3 * * 1", "five fields"),
        ("", "five fields"),
        ("@weakly", "Did you mean '@weekly'"),
        ("@every 1h", "no such shorthand"),
        ("60 3 * * *", "'60' as the minute"),
        ("*/0 3 * * *", r"'\*/0' as the minute"),
        ("0 22-2 * * *", "'22-2' as the hour"),
        ("0 3 L * *", "'l' as the day of the month"),
        ("0 3 * foo *", "'foo' as the month"),
        ("0 3 * * 1#2", "'1#2' as the weekday"),
        ("0 3 * * 5L", "'5l' as the weekday"),
        ("0 3 */2 * 1", "match both"),
        ("0 3 1 * */2", "match both"),
        ("0 3 * * 1/2", "reaches Sunday"),
        ("0 3 30 2 *", "never fire"),
        ("0 3 31 apr,jun *", "never fire"),
    ],
)
def test_what_a_server_would_misread_is_refused_with_the_reason(typed, reason):
    with pytest.raises(InputError, match=reason):
        Cron.parse(typed)


def test_the_next_times_are_in_utc():
    monday_at_two_utc = datetime(2026, 1, 5, 4, tzinfo=timezone(timedelta(hours=2)))
    times = Cron.parse("0 3 * * mon").next_times(monday_at_two_utc)
    assert times == [datetime(2026, 1, day, 3, tzinfo=UTC) for day in (5, 12, 19)]


def test_with_both_day_fields_set_either_one_fires():
    times = Cron.parse("0 0 7 * 7").next_times(datetime(2026, 1, 1, tzinfo=UTC))
    assert [time.day for time in times] == [4, 7, 11]
