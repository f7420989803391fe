# ruff: noqa: F811  (A test's argument names an imported fixture.)
import copy
import json
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from tests.kfp_server import kfp, recipe, rlhf  # noqa: F401

MONDAYS, SUNDAYS = "0 3 * * 1", "0 3 * * 7"


@pytest.fixture
def schedule(kfp, rlhf, recipe):
    def apply(cron, *flags, name="support", code=0):
        return rlhf("schedule", *recipe(name), "--cron", cron, *flags, code=code)

    return apply


def held(kfp):
    return [(each["trigger"]["cron_schedule"]["cron"], each["status"]) for each in kfp.recurring]


def start_run(kfp):
    kfp.runs.append({"run_id": "busy", "recurring_run_id": kfp.recurring[0]["recurring_run_id"], "state": "RUNNING"})


def test_a_schedule_is_a_recurring_run_with_no_overlap_and_no_catching_up(kfp, schedule):
    before = datetime.now(UTC)
    times = [datetime.fromisoformat(line.strip()) for line in schedule(MONDAYS).out.splitlines()[2:]]
    assert held(kfp) == [("0 0 3 * * 1", "ENABLED")]
    (made,) = kfp.recurring
    assert (made["max_concurrency"], made["no_catchup"], made["service_account"]) == ("1", True, "pipeline-runner")
    assert made["pipeline_version_reference"]["pipeline_version_id"] == kfp.versions[0]["pipeline_version_id"]
    assert f"{times[0]:%a %H:%M %Z}" == "Mon 03:00 UTC"
    assert before < times[0] <= datetime.now(UTC) + timedelta(weeks=1)
    assert times == [times[0] + timedelta(weeks=weeks) for weeks in range(3)]


def test_repeating_it_only_reads(kfp, schedule):
    schedule(MONDAYS)
    kfp.operations.clear()
    assert json.loads(schedule(MONDAYS, "--json").out)["change"] == "unchanged"
    assert all(operation.startswith(("Get", "List")) for operation in kfp.operations)


@pytest.mark.parametrize(
    ("cron", "flags", "field"),
    [
        (SUNDAYS, [], "trigger"),
        (MONDAYS, ["--set", "sft.lr=2e-5"], "pipeline_version_reference"),
        (MONDAYS, ["--service-account", "editor"], "service_account"),
        (MONDAYS, ["--service-account", "default-editor"], "service_account"),
        (MONDAYS, ["--experiment", "weekly"], "experiment_id"),
    ],
)
def test_a_change_replaces_it_with_never_two_enabled(kfp, schedule, cron, flags, field):
    schedule(MONDAYS)
    (old,) = kfp.recurring
    assert json.loads(schedule(cron, *flags, "--json").out)["change"] == "updated"
    (new,) = kfp.recurring
    assert new[field] != old[field]
    assert (new["status"], kfp.most_enabled) == ("ENABLED", 1)


@pytest.mark.parametrize("step", ["CreateRecurringRun", "DisableRecurringRun", "EnableRecurringRun"])
def test_a_failed_update_keeps_the_old_schedule(kfp, schedule, step):
    schedule(MONDAYS)
    before = copy.deepcopy(kfp.recurring)
    kfp.fail(step, 500)
    schedule(SUNDAYS, code=1)
    assert (kfp.recurring, kfp.most_enabled) == (before, 1)


def test_repeating_an_unfinished_update_finishes_it(kfp, schedule):
    schedule(MONDAYS)
    kfp.fail("DeleteRecurringRun", 500)
    schedule(SUNDAYS, code=1)
    assert held(kfp) == [("0 0 3 * * 1", "DISABLED"), ("0 0 3 * * 0", "ENABLED")]
    schedule(SUNDAYS)
    assert held(kfp) == [("0 0 3 * * 0", "ENABLED")]


def test_two_commands_at_once_leave_one_schedule(kfp, schedule):
    schedule(MONDAYS)
    rival = kfp.recurring.pop()
    kfp.before["CreateRecurringRun"].append(lambda: kfp.recurring.append(rival))
    schedule(SUNDAYS)
    assert held(kfp) == [("0 0 3 * * 0", "ENABLED")]


def test_an_update_spares_a_run_in_progress_and_warns_of_overlap(kfp, schedule):
    schedule(MONDAYS)
    start_run(kfp)
    notices = schedule(SUNDAYS).err
    assert f"{kfp.url}/#/runs/details/busy" in notices
    assert "two runs will overlap" in notices
    assert kfp.runs[0]["state"] == "RUNNING"


def test_a_paused_schedule_stays_paused_through_an_update(kfp, rlhf, schedule):
    schedule(MONDAYS)
    rlhf("schedule", "pause", "support")
    assert "It is paused" in schedule(SUNDAYS).out
    assert held(kfp) == [("0 0 3 * * 0", "DISABLED")]


def test_resuming_starts_afresh_so_that_no_missed_time_is_run(kfp, rlhf, schedule):
    schedule(MONDAYS)
    (old,) = copy.deepcopy(kfp.recurring)
    rlhf("schedule", "pause", "support")
    rlhf("schedule", "resume", "support")
    (new,) = kfp.recurring
    assert {field for field in old if old[field] != new[field]} == {"recurring_run_id", "created_at"}


def test_resuming_during_a_run_keeps_the_schedule_that_waits_for_it(kfp, rlhf, schedule):
    schedule(MONDAYS)
    before = copy.deepcopy(kfp.recurring)
    start_run(kfp)
    rlhf("schedule", "pause", "support")
    rlhf("schedule", "resume", "support")
    assert kfp.recurring == before


def test_schedules_in_a_profile_are_listed_and_deleted_and_others_left_alone(kfp, rlhf, schedule, monkeypatch):
    kfp.profile, kfp.token, profile = "team", "secret", ["--namespace", "team"]
    monkeypatch.setenv("RLHF_KFP_TOKEN", "secret")
    by_hand = {"recurring_run_id": "by-hand", "display_name": "support", "status": "ENABLED"}
    kfp.recurring.append(dict(by_hand))
    schedule(MONDAYS, *profile)
    schedule("@daily", *profile, name="legal")
    rlhf("schedule", "pause", "legal", *profile)
    _, legal, support = rlhf("schedule", "list", *profile).out.splitlines()
    assert legal == "legal    0 0 * * *  paused"
    assert support.startswith(f"support  {MONDAYS}  20")

    assert "Did you mean 'support'?" in rlhf("schedule", "delete", "suport", *profile, code=2).err
    rlhf("schedule", "delete", "support", *profile)
    assert [row["name"] for row in json.loads(rlhf("schedule", "list", *profile, "--json").out)] == ["legal"]
    assert by_hand in kfp.recurring


@pytest.mark.parametrize(
    ("cron", "flags", "words"),
    [
        ("0 3 30 2 *", [], "never fire"),
        (MONDAYS, ["--target", "argo"], "go together"),
        (MONDAYS, ["--output", "cron.yaml"], "go together"),
        (MONDAYS, ["--target", "argo", "--output", "cron.yaml", "--experiment", "x"], "for --target kfp"),
    ],
)
def test_bad_input_is_refused_before_any_request(kfp, schedule, cron, flags, words):
    assert words in schedule(cron, *flags, code=2).err
    assert kfp.operations == []


def test_argo_gets_a_cron_workflow_with_no_server(rlhf, recipe, tmp_path, monkeypatch):
    pytest.importorskip("hera")
    monkeypatch.delenv("KF_PIPELINES_ENDPOINT", raising=False)
    file = tmp_path / "cron.yaml"
    output = rlhf("schedule", *recipe(), "--cron", SUNDAYS, "--target", "argo", "--output", file, "--json")
    (workflow,) = [each for each in yaml.safe_load_all(file.read_text()) if each["kind"] == "CronWorkflow"]
    assert workflow["spec"]["schedules"] == ["0 3 * * 0"]
    assert len(json.loads(output.out)["next"]) == 3
