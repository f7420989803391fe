import json
from pathlib import Path

import pytest
import yaml
from kfp import components, local

from kfp_rlhf.pipelines.backends.kfp_pipeline import compile_pipeline
from kfp_rlhf.pipelines.generated import generated_files
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.runs import last_finished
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


@pytest.mark.parametrize(
    "overrides",
    [[], ["ppo.model=moe"], ["sft=false", "moe=false", "reward_gate=false"], ["polish={stage: sft, model: moe}"]],
)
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
        assert [(each["secretName"], each["optional"]) for each in executor["secretAsEnv"]] == [
            ("keys", False),
            ("keys", True),
            *([("hook", False)] if "finish" in name else []),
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


def kfp_step(documents):
    """What `sft`'s step has in the pipeline, and in its settings for Kubernetes."""
    specs = documents[0]["deploymentSpec"], documents[1]["platforms"]["kubernetes"]["deploymentSpec"]
    return specs[0]["executors"]["exec-sft"]["container"] | specs[1]["executors"]["exec-sft"]


def test_kfps_own_launcher_sees_none_of_the_recipes_aws_variables(compiled):
    step = kfp_step(compiled("kfp", *CLUSTER, "cluster.env={AWS_REGION: there}"))
    names = [each["name"] for each in step["env"]] + [
        key["envVar"] for each in step["secretAsEnv"] for key in each["keyToEnv"]
    ]
    assert names == [
        f"RLHF_STEP_AWS_{name}"
        for name in ("ENDPOINT_URL", "REGION", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
    ]


def test_steps_can_start_on_the_pool_that_the_jobs_use(compiled):
    toleration = {"key": "gpu", "operator": "Equal", "value": "yes", "effect": "NoExecute", "tolerationSeconds": 5}
    overrides = [
        f"cluster.tolerations={json.dumps([toleration])}",
        "cluster.node_selector={pool: gpu}",
        "cluster.priority_class=low",
    ]
    step, argo = kfp_step(compiled("kfp", *overrides)), compiled("argo", *overrides)[0]["spec"]
    assert (step["tolerations"], step["nodeSelector"]) == (
        [toleration | {"tolerationSeconds": "5"}],
        {"labels": {"pool": "gpu"}},
    )
    assert (step["resources"]["resourceCpuRequest"], step["resources"]["resourceMemoryRequest"]) == ("100m", "256Mi")
    assert (argo["tolerations"], argo["nodeSelector"], argo["podPriorityClassName"]) == (
        [toleration],
        {"pool": "gpu"},
        "low",
    )


def test_steps_mount_the_volumes_that_they_read_and_not_the_jobs_cache(compiled, rlhf, tmp_path):
    nfs = {"server": "files", "path": "/"}
    volumes = [
        {"mountPath": "/cache", "persistentVolumeClaim": {"claimName": "cache"}},
        {"mountPath": "/tls", "secret": {"secretName": "tls"}},
        {"mountPath": "/data", "readOnly": True, "nfs": nfs},
    ]
    overrides = [f"cluster.volumes={json.dumps(volumes)}", "cluster.env={RLHF_CACHE: /cache, AWS_CA_BUNDLE: /tls/ca}"]
    step = kfp_step(compiled("kfp", *overrides))
    assert ("pvcMount" in step, step["secretAsVolume"][0]["mountPath"], len(step["env"])) == (False, "/tls", 1)

    assert kfp_step(compiled("kfp", *overrides, "model=s3://team/base"))["pvcMount"][0]["mountPath"] == "/cache"
    dotted = "cluster.volumes=[{mountPath: /tls, configMap: {name: kube-root-ca.crt}}]"  # No volume can be named so.
    assert "configMapAsVolume" not in kfp_step(compiled("kfp", *overrides, dotted))

    overrides.append("data.prompts=/data/prompts.csv")
    argo = compiled("argo", *overrides)[0]["spec"]
    assert argo["volumes"] == [{"name": "shared-0", "secret": {"secretName": "tls"}}, {"name": "shared-1", "nfs": nfs}]
    assert argo_template(argo, "start")["container"]["volumeMounts"][1] == {
        "name": "shared-1",
        "mountPath": "/data",
        "readOnly": True,
    }
    code, _, err = rlhf("compile", "smoke", "--output", tmp_path / "a", *(f"--set={each}" for each in overrides))
    assert (code, "KFP cannot give its steps the nfs volume at /data" in err) == (2, True)


@pytest.mark.parametrize(("initless", "names"), [(False, {"init", "wait"}), (True, {"supervisor"})])
def test_argos_own_containers_are_locked_down_by_the_names_that_they_have(compiled, initless, names):
    patch = json.loads(compiled("argo", f"cluster.argo_initless={initless}")[0]["spec"]["podSpecPatch"])
    assert {each["name"] for containers in patch.values() for each in containers} == names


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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You may be attemping", "ignore:.* no effect in the current local runner")
def test_the_compiled_pipeline_runs_through_kfps_own_runner_and_rlhf_run_then_has_nothing_to_do(rlhf, tmp_path):
    root, overrides = str(tmp_path / "root"), ["cluster.launcher=local", "moe=false", "ppo.max_steps=2"]
    compile_pipeline(Recipe.load("smoke", overrides), tmp_path / "pipeline.yaml", root)
    local.init(local.SubprocessRunner(use_venv=False), str(tmp_path / "kfp"), workspace_root=str(tmp_path / "work"))
    components.load_component_from_file(str(tmp_path / "pipeline.yaml"))()
    result = last_finished(locate(root))
    assert (result.outcome, list(result.stages)) == ("promoted", ["prepare", "sft", "reward", "ppo", "evaluate"])
    again = rlhf("run", "smoke", "--root", root, "--json", *(f"--set={each}" for each in overrides)).json
    assert (again["outcome"], again["model"]) == ("unchanged", result.model)
