"""The real `datasets` and `huggingface_hub`, against a stand-in for the hub on the loopback interface."""

import pytest

from kfp_rlhf.trainer.data.clean import read_rows
from kfp_rlhf.trainer.data.sources import open_source
from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.runtime.job import Job
from tests import hub_server
from tests.stages import settings_of

hub = hub_server.hub

CARD = """---
configs:
- {config_name: short, default: true, data_files: [{split: train, path: train-*.csv}, {split: test, path: test.csv}]}
- {config_name: long, data_files: [{split: extra, path: long.csv}]}
---
"""
FIRST = {"README.md": CARD, "train-0.csv": "prompt\n007\n", "test.csv": "prompt\nTest\n", "long.csv": "prompt\nLong\n"}
READABLE = {
    "hf://team/data": ("revision={new}", "revision:{new}", ["007", "NA"]),
    "hf://team/data?revision=v1": ("revision={old}", "revision:{old}", ["007"]),
    "hf://team/data?split=test": ("split=test&revision={new}", "revision:{new} split:test", ["Test"]),
    "hf://team/data?config=long": ("config=long&revision={new}", "revision:{new} config:long", ["Long"]),
}
UNREADABLE = {
    "hf://team/absent": (2, "Check the name"),
    "hf://team/data?revision=v9": (2, "no such revision"),
    "hf://team/data?split=tst": (2, "Did you mean 'test'"),
    "hf://team/data?config=medium": (2, "'medium' not found"),
    "hf://team/busy": (1, "503"),
}
STEPS = ["revision/main", "README.md", "data.py", "tree/", "train-1.csv"]


@pytest.fixture
def commits(hub, monkeypatch):
    monkeypatch.setattr("kfp_rlhf.trainer.store.retry._FIRST_PAUSE", 0.001)
    hub.fail("team/busy", 503)
    second = FIRST | {"train-1.csv": "prompt\nNA\n"}
    return {"old": hub.push("team/data", FIRST, "v1"), "new": hub.push("team/data", second)}


def prompts(source):
    return [row.record["prompt"][0]["content"] for row in read_rows(source, "prompts")]


@pytest.mark.parametrize("uri", READABLE)
def test_a_split_is_pinned_to_its_commit_and_read_as_typed(hub, commits, uri):
    (query, content, expected), source = READABLE[uri], open_source(uri)
    assert (source.uri, source.content) == (f"hf://team/data?{query}".format(**commits), content.format(**commits))
    assert prompts(source) == expected
    assert not any("/counter" in request for request in hub.requests)


@pytest.mark.parametrize("uri", UNREADABLE)
def test_what_the_hub_cannot_give_is_explained(commits, uri):
    exit_code, cause = UNREADABLE[uri]
    with pytest.raises(RlhfError, match=cause) as failure:
        prompts(open_source(uri))
    assert failure.value.exit_code == exit_code
    assert uri in str(failure.value)


@pytest.mark.parametrize("fault", [503, "reset"])
@pytest.mark.parametrize("step", STEPS)
def test_an_outage_at_any_step_is_a_failure_to_try_again(hub, commits, step, fault):
    hub.fail(step, fault)
    with pytest.raises(RlhfError) as failure:
        prompts(open_source("hf://team/data"))
    assert failure.value.exit_code == 1


@pytest.mark.parametrize("fault", [429, "reset", "cut", "page"])
def test_an_outage_that_ends_changes_nothing(hub, commits, monkeypatch, fault):
    monkeypatch.setenv("RLHF_OUTAGE_SECONDS", "60")
    for step in STEPS:
        hub.fail(f"GET .*{step}", fault, times=1)
    assert prompts(open_source("hf://team/data")) == ["007", "NA"]


@pytest.mark.parametrize(("ref", "uri"), [("main", "hf://team/data"), ("v1", "hf://team/data?revision=v1")])
def test_a_job_keeps_its_commit_in_other_processes_and_on_resume(hub, commits, tmp_path, ref, uri):
    settings = settings_of("sft", model="builtin://tiny-llama", data=uri, output=tmp_path / "out")
    preparing = settings_of("prepare", prompts=[uri], output=tmp_path / "prepared")
    launched, prepared = Job.plan(settings), Job.plan(preparing)
    hub.push("team/data", FIRST, ref)
    assert Job.plan(prepared.settings).sources == prepared.sources != Job.plan(preparing).sources
    assert Job.plan(settings).data.content != launched.data.content
    with Job.plan(launched.settings).output.claimed():
        assert Job.plan(settings).data.content == launched.data.content
