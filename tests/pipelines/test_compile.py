import json
from pathlib import Path

import pytest
import yaml

from kfp_rlhf.pipelines.generated import generated_files
from kfp_rlhf.pipelines.kfp_pipeline import compile_pipeline
from kfp_rlhf.pipelines.recipe import Recipe
from tests.compiled import argo_steps, argo_template, kfp_steps

CLUSTER = [
    "cluster.s3_secret=keys",
    "cluster.s3_endpoint=http://s3:9000",
    "notify.secret=hook",
    "cluster.image_pull_secrets=pull",
]


@pytest.fixture
def compiled(rlhf, tmp_path):
    def compile_(target, *overrides):
        ended = rlhf(
            "compile", "smoke", "--target", target, "--output", tmp_path / target, *(f"--set={o}" for o in overrides)
        )
        assert ended.code == 0, ended.err
        return list(yaml.safe_load_all((tmp_path / target).read_text()))

    return compile_


@pytest.mark.parametrize("overrides", [[], ["ppo.model=moe"], ["sft=false", "moe=false", "reward_gate=false"]])
def test_argo_has_the_steps_edges_and_conditions_of_kfp(compiled, overrides):
    kfp, argo = compiled("kfp", *overrides)[0], compiled("argo", *overrides)[0]["spec"]
    assert argo_steps(argo) == kfp_steps(kfp)
    assert {each["name"] for each in argo["arguments"]["parameters"]} == kfp["root"]["inputDefinitions"][
        "parameters"
    ].keys()


def test_ppo_waits_behind_both_conditions_and_the_last_step_behind_none(compiled):
    steps = kfp_steps(compiled("kfp")[0])
    assert steps["ppo"]["conditions"] == ["start.Output", "reward-gate.Output"]
    assert steps["ppo"]["after"] == {"start", "prepare", "sft", "reward", "reward-gate"}
    assert steps["ppo"]["arguments"]["reward_model"] == "reward.Output"
    assert (steps["finish"]["after"], steps["finish"]["conditions"]) == ("anything", [])


def test_parameters_are_typed_and_described_and_nothing_is_cached_or_installed(compiled):
    pipeline, _ = compiled("kfp", "cluster.gpus=4")
    parameters = pipeline["root"]["inputDefinitions"]["parameters"]
    kinds = {
        name: parameters[name]["parameterType"] for name in ("root", "model", "preferences", "gpus", "ppo_settings")
    }
    assert list(kinds.values()) == ["STRING", "STRING", "LIST", "NUMBER_INTEGER", "STRING"]
    assert all(each["description"] for each in parameters.values())
    assert (parameters["gpus"]["defaultValue"], "defaultValue" in parameters["root"]) == (4, False)
    assert "enableCache" not in json.dumps(pipeline)
    assert "pip install" not in json.dumps(pipeline)


def test_steps_get_the_clusters_secrets_by_name(compiled, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    documents = compiled("kfp", *CLUSTER)
    executors = documents[1]["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    assert executors.keys() == documents[0]["deploymentSpec"]["executors"].keys()
    for name, executor in executors.items():
        assert executor["securityContext"] == {"runAsNonRoot": True}
        assert [each["secretName"] for each in executor["secretAsEnv"]] == [
            "keys",
            *(["hook"] if "finish" in name else []),
        ]

    [argo] = compiled("argo", *CLUSTER)
    variables = {each["name"]: each for each in argo_template(argo["spec"], "finish")["container"]["env"]}
    assert variables["RLHF_WEBHOOK"]["valueFrom"]["secretKeyRef"] == {"name": "hook", "key": "RLHF_WEBHOOK"}
    assert variables["AWS_ENDPOINT_URL"]["value"] == "http://s3:9000"
    assert "hunter2" not in json.dumps([documents, argo])


def test_steps_get_the_jobs_variables_but_not_paths_into_volumes_that_they_lack(compiled, tmp_path):
    volumes = "[{mountPath: /cache, emptyDir: {}}, {mountPath: /data, persistentVolumeClaim: {claimName: a}}]"
    overrides = [f"cluster.volumes={volumes}", "cluster.env={HF_HOME: /cache/hub, CA: /data/ca, PRICE: $(HOME)}"]
    for executor in compiled("kfp", *overrides)[0]["deploymentSpec"]["executors"].values():
        assert {each["name"]: each["value"] for each in executor["container"]["env"]} == {
            "CA": "/data/ca",
            "PRICE": "$$(HOME)",
        }
    compile_pipeline(Recipe.load("smoke", overrides), tmp_path / "here.yaml", in_pods=False)
    executors = yaml.safe_load((tmp_path / "here.yaml").read_text())["deploymentSpec"]["executors"]
    assert not any("env" in executor["container"] for executor in executors.values())


def test_an_address_with_credentials_is_not_compiled(rlhf, tmp_path):
    code, _, err = rlhf(
        "compile", "smoke", "--output", tmp_path / "a", "--set", "data.prompts=https://me:hunter2@host/a"
    )
    assert (code, "hunter2" in err, (tmp_path / "a").exists()) == (2, False, False)


def test_the_committed_files_are_fresh():
    for path, text in generated_files():
        # Importing Hera changes how PyYAML quotes long strings, so YAML is compared by what it says.
        read = (lambda text: list(yaml.safe_load_all(text))) if path.endswith(".yaml") else str
        assert read((Path(__file__).parents[2] / path).read_text()) == read(text), "Run `make generated`."


def test_a_local_file_compiles_with_a_warning(rlhf, tmp_path):
    assert rlhf("compile", "smoke", "--output", tmp_path / "a").err == ""
    ended = rlhf("compile", "smoke", "--output", tmp_path / "a", "--set", f"data.prompts={tmp_path}/prompts.csv")
    assert ended.code == 0
    assert f"prompts is the local path {tmp_path}/prompts.csv, which a job's pods cannot see" in ended.err


def test_a_flag_that_is_left_out_is_told_from_one_without_its_value(rlhf):
    assert rlhf("compile", "smoke").err == "Error: --output is required. The YAML file to write.\n"
    assert "requires an argument" in rlhf("compile", "smoke", "--output").err
