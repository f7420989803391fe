import pytest

from kfp_rlhf.components.launch import LaunchSettings, Request, all_settings, describe
from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.errors import InputError

SFT = {"model": "m", "data": "d", "output": "o"}


def parse(**values):
    return Request.parse("sft", SFT | values, "here").launch


@pytest.mark.parametrize("stage", STAGES)
def test_no_launch_setting_shares_a_name_with_a_stages(stage):
    assert not LaunchSettings.model_fields.keys() & STAGES[stage].model_fields.keys()


def test_prepare_is_placed_like_any_stage_but_has_one_process_and_no_gpu():
    assert LaunchSettings.model_fields.keys() - all_settings("prepare").model_fields.keys() == {
        *("nodes", "nproc", "gpus", "gpu_memory", "gpu_resource")
    }


def test_nproc_follows_gpus_unless_it_is_given():
    assert (parse().nproc, parse(gpus=8).nproc, parse(gpus=8, nproc=1).nproc) == (1, 8, 1)
    assert parse(gpus=8).model_dump(exclude_unset=True) == {"gpus": 8}


@pytest.mark.parametrize("given", ['{"A": "x y", "N": 4}', "{A: x y, N: 4}", "A: x y\nN: 4", {"A": "x y", "N": 4}])
def test_a_structured_setting_is_json_yaml_or_the_thing_itself(given):
    assert parse(env=given).env == {"A": "x y", "N": "4"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"env": "A=b"}, "'env' is not valid: it should look like {NAME: text}"),
        ({"env": {"VERSION": 3.10}}, "with quotes around"),
        ({"env": {"A": {"secret": "s"}}}, "{NAME: {secret: SECRET, key: KEY}}"),
        ({"env": {"A": {"secret": "Not A Name", "key": "k"}}}, "{NAME: {secret: SECRET, key: KEY}}"),
        ({"volumes": "[{persistentVolumeClaim: {claimName: a}}]"}, "should look like [{mountPath: /data"),
        ({"tolerations": "[{"}, "should look like [{key:"),
        ({"memory": "32GB"}, "should look like 32Gi"),
        ({"memory": 32}, "should look like 32Gi"),
        ({"cpu": "many"}, "should look like 4 or 500m"),
        ({"namespace": "My Team"}, "lower-case letters"),
        ({"image_pull_secrets": ["fine", "Not_Fine"]}, "lower-case letters"),
        ({"gpus": 2, "nproc": 4}, "each process needs a GPU"),
        ({"launcher": "trainjob", "priority_class": "low", "runtime": "ours"}, "Put it there, or name no runtime"),
        ({"nodes": 2, "strategy": "naive"}, "`naive` runs one process"),
    ],
)
def test_a_wrong_setting_is_explained(values, message):
    with pytest.raises(InputError, match=r"^here: ") as error:
        parse(**values)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "values", [{"env": {"HF_TOKEN": "hunter2"}}, {"s3_endpoint": "https://me:hunter2@s3.example"}], ids=["env", "url"]
)
def test_a_credential_in_plain_text_is_refused_without_showing_it(values):
    with pytest.raises(InputError, match="_secret") as error:
        parse(**values)
    assert "hunter2" not in str(error.value)


def test_a_capacity_factor_is_refused_before_several_processes_start():
    values = {"model": "-", "data": "-", "output": "-", "capacity_factor": 1.25}
    assert Request.parse("moe", values, "here").settings.capacity_factor == 1.25
    with pytest.raises(InputError, match="capacity_factor works in one process only"):
        Request.parse("moe", values | {"nproc": 2}, "here")


def test_one_secret_may_serve_both_s3_and_the_hub():
    assert set(parse(s3_secret="all", hub_secret="all").secrets()["all"]) == {
        *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
    }


def test_the_local_launcher_refuses_several_nodes():
    with pytest.raises(InputError, match="the local launcher has one machine"):
        describe(Request.parse("sft", SFT | {"nodes": 2}, "here"))
