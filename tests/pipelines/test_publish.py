"""Weeks of runs that publish: to a real MLflow, to a real API server, and to the Model Registry or its stand-in."""

import json
import shutil
import uuid
from pathlib import Path

import pytest
import yaml

from kfp_rlhf.components import publish as component
from kfp_rlhf.components.container import run_component
from kfp_rlhf.components.release import promotion, rollback
from kfp_rlhf.components.release.publish import kserve as kserve_publisher
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.run import notify
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store import locate
from tests import registries
from tests.cluster.client import eventually
from tests.cluster.control_plane import write_kubeconfig
from tests.graphs import GraphRun
from tests.proxy import Proxy

pytestmark = pytest.mark.slow

STATUS, VERSION = "kfp-rlhf/status", "kfp-rlhf/version"
CLAIM = "pvc://models/rlhf"


class Outside:
    """The three destinations, as their own clients see them. The two registries are behind networks that can fail."""

    def __init__(self, mlflow, registry_url, kserve):
        self.mlflow, self.registry_url, self.kserve = mlflow, registry_url, kserve
        self.name = f"desk-{uuid.uuid4().hex[:8]}"
        self.networks = {"mlflow": Proxy(mlflow.tracking_uri), "model_registry": Proxy(registry_url)}
        self.settings = {name: {"url": each.endpoint, "name": self.name} for name, each in self.networks.items()}
        self.settings |= {"kserve": {"name": self.name}, "root_uri": CLAIM}

    def only(self, *names):
        return [f"publish.{name}=false" for name in ("mlflow", "model_registry", "kserve") if name not in names]

    def service(self):
        return self.kserve.admin.get("InferenceService", self.name)

    def in_mlflow(self):
        return sorted(self.mlflow.search_model_versions(f"name = '{self.name}'"), key=lambda each: int(each.version))

    def in_registry(self):
        return registries.registered(self.registry_url, self.name)[1]

    def statuses(self):
        found = [each.tags[STATUS] for each in self.in_mlflow()]
        assert [each[STATUS] for each in self.in_registry()] == found
        return found

    def production(self):
        """The address on which all three agree."""
        model, versions = registries.registered(self.registry_url, self.name)
        [[uri]] = [each["uris"] for each in versions if each["name"] == model[VERSION]]
        assert self.mlflow.get_model_version_by_alias(self.name, "production").source == uri
        assert self.served() == uri
        return uri

    def served(self):
        uri = self.service()["spec"]["predictor"]["model"]["storageUri"]
        eventually(lambda: self.kserve.serving(self.name) == [uri], "the old pod to go")
        assert uri.endswith("/model/")
        return uri.rstrip("/")


@pytest.fixture
def outside(team, mlflow, kserve, monkeypatch):
    monkeypatch.setattr(kserve_publisher, "POLL_SECONDS", 0.05)
    with registries.model_registry() as url:
        outside = Outside(mlflow, url, kserve)
        team.standing = ["approval=auto", f"publish={json.dumps(outside.settings)}"]
        yield outside
        for network in outside.networks.values():
            network.go_away()


def address(team, result):
    return result["model"].replace(str(team.root), CLAIM)


def test_a_run_publishes_its_promotion_to_all_three_and_a_rollback_takes_all_three_back(team, outside):
    first = team.run(1)
    assert (first["outcome"], first["reasons"], outside.production()) == ("promoted", [], address(team, first))
    second = team.run(2)
    assert outside.production() == address(team, second) != address(team, first)
    assert {name: each["address"] for name, each in second["published"].items()} == {
        "model_registry": f"model-registry://{outside.name}/{outside.in_registry()[1]['name']}",
        "mlflow": f"models:/{outside.name}/2",
        "kserve": f"http://{outside.name}.example.com",
    }
    assert outside.statuses() == ["earlier", "production"]

    assert team("rollback").code == 0
    assert (outside.production(), outside.statuses()) == (address(team, first), ["production", "withdrawn"])
    assert [each["state"] for each in outside.in_registry()] == ["LIVE", "ARCHIVED"]
    assert team("rollback", "--to", 2).code == 0
    assert (outside.production(), outside.statuses()) == (address(team, second), ["earlier", "production"])
    assert [each["state"] for each in outside.in_registry()] == ["LIVE", "LIVE"]


def test_a_version_has_its_card_its_metrics_and_its_lineage(team, outside):
    result = team.run(1)
    [in_mlflow], [in_registry] = outside.in_mlflow(), outside.in_registry()
    card = locate(str(team.root)).read(team.served()["card"].removeprefix(f"{team.root}/")).decode()
    assert in_mlflow.description == in_registry["description"] == card[card.index("# Production model") :]
    assert float(in_mlflow.tags["metrics.win_rate"]) == in_registry["metrics.win_rate"] == 0.9
    for described in (in_mlflow.tags, in_registry):
        assert described["lineage.sft"] == result["stages"]["sft"]["uri"]
        assert described["evaluation"] == result["stages"]["evaluate"]["uri"]
        assert (described["lineage.base"], described["version"]) == ("builtin://tiny-llama", "1")


def test_a_card_that_is_too_long_is_cut_at_a_section_and_says_where_it_is(team, outside):
    team.run(1, "publish=false")
    name = team.served()["card"].removeprefix(f"{team.root}/")
    locate(str(team.root)).write(name, f"# Title\n\nShort.\n\n## Long\n\n{'ü' * 5000}\n".encode())
    team.run(1)
    assert outside.in_mlflow()[0].description == f"# Title\n\nShort.\n\nThe whole card is {team.served()['card']}\n"


def test_to_publish_again_changes_nothing(team, outside):
    team.run(1)
    before = outside.in_registry(), outside.in_mlflow(), outside.service()["metadata"]["generation"]
    assert team.run(1)["outcome"] == "unchanged"
    assert team("publish", "--json").json["mlflow"] == {"address": f"models:/{outside.name}/1", "error": None}
    assert (outside.in_registry(), outside.in_mlflow(), outside.service()["metadata"]["generation"]) == before


def test_an_outage_loses_no_promotion_is_reported_and_is_made_good_by_the_next_run(team, outside, monkeypatch):
    notices = []
    monkeypatch.setattr(notify, "_deliver", lambda _, notice: notices.append(notice))
    for network in outside.networks.values():
        network.go_away()
    team.run(1)
    second = team.run(2, "notify.webhook=http://127.0.0.1:1")
    assert (second["outcome"], team.served()["version"], outside.served()) == ("promoted", 2, address(team, second))
    assert [name for name, each in second["published"].items() if each["error"]] == ["model_registry", "mlflow"]
    assert "promoted. model_registry was not updated: Cannot reach http://127.0.0.1" in notices[0]["text"]
    assert "mlflow was not updated" in (team.root / "runs" / second["run"] / "report.html").read_text()
    logs = team("logs", second["run"]).out
    assert logs.index("Promoted ") < logs.index("model_registry: Cannot reach")

    for network in outside.networks.values():
        network.come_back()
    again = team.run(2)
    assert (again["outcome"], len(again["reasons"])) == ("unchanged", 1)
    assert (outside.production(), outside.statuses()) == (address(team, second), ["earlier", "production"])


@pytest.mark.parametrize("name", ["mlflow", "model_registry"])
@pytest.mark.parametrize("fault", ["reset", "unanswered"])
def test_a_publication_that_breaks_off_at_any_write_is_completed_with_nothing_twice(team, outside, name, fault):
    team.run(1, "publish=false")
    second = team.run(2, "publish=false")
    network, done = outside.networks[name], set()

    def break_off(request):
        """Each write fails on its first try. So every try gets one write further than the last."""
        write = request.method, request.path, request.headers["Content-Length"]
        return None if request.method == "GET" or write in done else done.add(write) or fault

    network.fault = break_off
    sets = [f"--set={each}" for each in (*team.standing, *outside.only(name))]
    codes = [team("publish", team.folder / "desk.yaml", *sets).code for _ in range(10)]
    assert (set(codes[:3]), codes[-1]) == ({4}, 0)
    network.fault = lambda request: None
    assert team.run(2)["outcome"] == "unchanged"
    assert (outside.production(), outside.statuses()) == (address(team, second), ["earlier", "production"])
    assert [len(each["uris"]) for each in outside.in_registry()] == [1, 1]


def test_a_rollback_that_cannot_be_published_stands_and_says_not_to_repeat_it(team, outside):
    first = team.run(1)
    team.run(2)
    outside.networks["mlflow"].go_away()
    ended = team("rollback", "--json")
    assert (ended.code, json.loads(ended.out)["version"], team.served()["model"]) == (4, 3, first["model"])
    assert "Production has changed. mlflow was not updated" in ended.err
    assert "Do not repeat this command" in ended.err
    outside.networks["mlflow"].come_back()
    assert (team("publish").code, outside.production()) == (0, address(team, first))


def test_a_rollback_during_a_publication_has_the_last_word(team, outside):
    first = team.run(1)

    def roll_back_once(request):
        if team.served()["version"] == 2:
            rollback.rollback(locate(str(team.root)))

    outside.networks["mlflow"].fault = roll_back_once
    assert team.run(2)["version"] == 2
    assert (outside.production(), outside.statuses()) == (address(team, first), ["production", "withdrawn"])


def test_a_held_candidate_is_published_when_it_is_approved(team, outside):
    held = team.run(1, "approval=manual")
    assert (held["outcome"], "published" in held, outside.service()) == ("held", False, None)
    assert (team("approve").code, outside.production()) == (0, address(team, held))


@pytest.mark.parametrize(
    ("fate", "cause"),
    [
        ("crashes", "its container kserve-container has failed 3 times (OOMKilled, exit code 137)"),
        ("pending", "1 s have passed, and KServe says: 0/1 nodes have a GPU"),
    ],
)
def test_a_service_that_does_not_become_ready_is_put_back_and_the_next_run_tries_again(team, outside, fate, cause):
    first = team.run(1)
    before, outside.kserve.fate = outside.service()["spec"], fate
    second = team.run(2, *["publish.kserve.timeout=1"] * (fate == "pending"))
    assert (second["outcome"], outside.service()["spec"], outside.served()) == (
        "promoted",
        before,
        address(team, first),
    )
    assert cause in second["published"]["kserve"]["error"]
    assert f"is put back to {address(team, first)}/" in second["reasons"][0]

    eventually(lambda: len(outside.kserve.admin.list("Pod")) == 1, "the new pod to go")
    outside.kserve.fate = "ready"
    assert (team.run(2)["outcome"], outside.production()) == ("unchanged", address(team, second))


def test_a_wait_that_was_interrupted_is_taken_up_and_still_knows_what_to_put_back(team, outside, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    first = team.run(1)
    outside.kserve.fate = "pending"
    with monkeypatch.context() as patch:
        patch.setattr(kserve_publisher._Service, "wait", interrupted)
        second = team.run(2)
    assert (second["outcome"], second["reasons"][0]) == ("promoted", "Publishing did not finish.")
    assert outside.service()["spec"]["predictor"]["model"]["storageUri"] == f"{address(team, second)}/"
    assert "is put back" in team.run(2, "publish.kserve.timeout=1")["published"]["kserve"]["error"]
    assert outside.served() == address(team, first)


def test_a_new_service_has_the_recipes_predictor_and_is_deleted_if_it_does_not_start(team, outside):
    predictor = {"serviceAccountName": "models", "model": {"resources": {"limits": {"memory": "8Gi"}}}}
    outside.kserve.fate = "pending"
    failed = team.run(1, "publish.kserve.timeout=1")
    assert (failed["published"]["kserve"]["error"].endswith("is deleted again."), outside.service()) == (True, None)
    outside.kserve.fate = "ready"
    team.run(1, f"publish.kserve.predictor={json.dumps(predictor)}")
    made = outside.service()["spec"]["predictor"]
    assert (made["serviceAccountName"], made["model"]["resources"]) == ("models", predictor["model"]["resources"])
    assert made["model"]["modelFormat"] == {"name": "huggingface"}


def test_a_teams_own_service_keeps_all_but_its_model_and_is_never_deleted(team, outside):
    model = {"modelFormat": {"name": "huggingface"}, "runtime": "vllm", "storageUri": "hf://org/base"}
    spec = {"predictor": {"minReplicas": 2, "annotations": {"team": "desk"}, "model": model}}
    outside.kserve.admin.create({"kind": "InferenceService", "metadata": {"name": outside.name}, "spec": spec})
    eventually(lambda: outside.service().get("status"), "the team's service")
    outside.kserve.fate = "crashes"
    assert "is put back" in team.run(1)["published"]["kserve"]["error"]
    assert outside.service()["spec"] == spec

    eventually(lambda: len(outside.kserve.admin.list("Pod")) == 1, "the new pod to go")
    outside.kserve.fate = "ready"
    uri, predictor = f"{address(team, team.run(1))}/", outside.service()["spec"]["predictor"]
    assert predictor["model"] == model | {"storageUri": uri}
    assert (predictor["minReplicas"], predictor["annotations"]["team"]) == (2, "desk")


def test_a_service_whose_server_would_ignore_the_model_is_refused(team, outside):
    spec = {"predictor": {"model": {"modelFormat": {"name": "huggingface"}, "args": ["--model_id=org/base"]}}}
    outside.kserve.admin.create({"kind": "InferenceService", "metadata": {"name": outside.name}, "spec": spec})
    assert "has --model_id" in team.run(1)["published"]["kserve"]["error"]
    assert outside.service()["spec"] == spec


def test_commands_find_the_service_in_the_runs_namespace_whatever_their_kubeconfig_says(team, outside, cluster):
    first = team.run(1)
    team.run(2)
    write_kubeconfig(cluster.kubeconfig, cluster.client_of("kfp-rlhf").within("default"))
    assert (team("rollback").code, outside.production()) == (0, address(team, first))
    assert team("publish", team.folder / "desk.yaml", *(f"--set={each}" for each in team.standing)).code == 0
    assert cluster.admin.within("default").list("InferenceService") == []


def test_gc_spares_the_model_that_the_service_was_put_back_to(team, outside):
    first = team.run(1)
    outside.kserve.fate = "crashes"
    later = [team.run(week, *outside.only("kserve")) for week in range(2, 6)]
    assert team("gc", "--keep=1", "--min-age-days=0", "--delete").code == 0
    assert outside.served() == address(team, first)
    assert [Path(each["model"], "weights").exists() for each in (first, later[0])] == [True, False]


def test_an_address_that_is_set_for_one_command_is_not_kept(team, outside):
    first = team.run(1)
    team.run(2)
    sets = [f"--set={each}" for each in (*team.standing, "publish.mlflow.url=http://127.0.0.1:1")]
    assert team("publish", team.folder / "desk.yaml", *sets).code == 4
    assert (team("rollback").code, outside.production()) == (0, address(team, first))


def test_a_rollback_to_a_base_that_cannot_be_published_says_so_and_leaves_no_alias(team, outside, tiny_model):
    team.run(1, f"model={tiny_model('llama')}")
    ended = team("rollback")
    assert (ended.code, "keeps the model that it has" in ended.err) == (4, True)
    assert outside.mlflow.get_registered_model(outside.name).aliases == {}
    assert [each.tags[STATUS] for each in outside.in_mlflow()] == ["withdrawn"]
    assert "which no stage made" in team("compare", "production", "last").err


def test_a_check_warns_of_a_base_that_cannot_be_published(team, outside, tiny_model):
    overrides = f"model={tiny_model('llama')}", *team.standing
    ended = team("check", team.folder / "desk.yaml", *(f"--set={each}" for each in overrides))
    assert "Warning: a rollback to the base model would not reach kserve, since KServe cannot read" in ended.out


def test_a_card_is_sent_without_the_values_of_its_slices(team, outside, monkeypatch):
    monkeypatch.setattr(promotion, "reasons_among", lambda *_: ['In the slice email="ann@example.com": It loses.'])
    assert team.run(1)["outcome"] == "rejected"
    assert team("approve", "--overrule", "Legal asked for it").code == 0
    [in_mlflow], [in_registry] = outside.in_mlflow(), outside.in_registry()
    assert "In the slice email=: It loses." in in_mlflow.description
    assert "ann@" not in f"{in_mlflow}{in_registry}"


def test_a_rollback_creates_no_service_in_a_cluster_that_lacks_it(team, outside):
    team.run(1), team.run(2)
    outside.kserve.admin.delete("InferenceService", outside.name)
    ended = team("rollback")
    assert (ended.code, "Check KUBECONFIG" in ended.err, outside.service()) == (4, True, None)


def test_a_copy_of_the_root_changes_nothing_outside_until_it_takes_over(team, outside):
    first, second = team.run(1), team.run(2)
    copy = shutil.copytree(team.root, team.folder / "copy")
    ended = team.rlhf("rollback", "--root", copy)
    assert (ended.code, outside.production()) == (4, address(team, second))
    assert ended.err.splitlines()[-1].count(f"follows the root {team.root}") == 3
    assert team.rlhf("publish", "--root", copy, "--take-over").code == 0
    assert outside.production() == address(team, first)
    assert (team("publish").code, outside.production()) == (4, address(team, first))


def test_a_trial_that_promotes_nothing_publishes_nothing_and_a_recipe_without_publish_ends_it(team, outside):
    team.run(1), team.run(2)
    assert "published" not in team.run(3, "promote=false")
    assert (team("rollback").code, outside.statuses()) == (0, ["production", "withdrawn"])
    team.run(4, "publish=false")
    assert "do not reach kserve or mlflow or model_registry" in team("logs", "last", "start").out
    assert (team("rollback").code, outside.statuses()) == (0, ["production", "withdrawn"])
    assert "nowhere to publish" in team("publish").err


def test_a_base_model_on_the_hub_is_published_at_its_commit(team, outside):
    team.run(1)
    entry = team.served() | {"base": {"uri": "org/base@abc", "content": "revision:abc"}}
    (team.root / "registry/production.json").write_text(json.dumps(entry))
    assert team("rollback").code == 0
    assert outside.service()["spec"]["predictor"]["model"]["storageUri"] == "hf://org/base:abc"
    assert outside.mlflow.get_model_version_by_alias(outside.name, "production").source == "hf://org/base:abc"
    assert [each["name"][:3] for each in outside.in_registry()] == ["v1-", "v0-"]


def test_a_freed_version_is_marked_and_one_that_was_never_published_is_left_out(team, outside):
    team.run(1, *outside.only("mlflow", "model_registry"))
    for week in range(2, 6):
        team.run(week, "publish=false")
    assert team("gc", "--keep=1", "--min-age-days=0", "--delete").code == 0
    team.run(5)
    assert outside.statuses() == ["freed", "earlier", "production"]
    assert [each["state"] for each in outside.in_registry()] == ["ARCHIVED", "LIVE", "LIVE"]


def test_a_token_goes_only_to_its_own_server_and_a_refusal_names_its_variable(team, outside, monkeypatch):
    (team.folder / "token").write_text("from-a-file\n")
    monkeypatch.setenv("RLHF_MODEL_REGISTRY_TOKEN_FILE", str(team.folder / "token"))
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "for-mlflow\n")
    team.run(1)
    sent = {name: {each.headers["Authorization"] for each in net.requests} for name, net in outside.networks.items()}
    assert sent == {"mlflow": {"Bearer for-mlflow"}, "model_registry": {"Bearer from-a-file"}}
    kept = b"".join(path.read_bytes() for path in team.root.rglob("*") if path.is_file())
    assert (b"from-a-file" in kept, b"for-mlflow" in kept) == (False, False)
    outside.networks["model_registry"].fault = lambda request: (403, b"RBAC: access denied")
    assert "RBAC: access denied. Set RLHF_MODEL_REGISTRY_TOKEN" in team("publish").err
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "for-mlflow\nand more")
    ended = team("publish")
    assert ("has more than one line" in ended.err, "for-mlflow" in ended.err) == (True, False)


def test_the_compiled_pipeline_publishes_as_it_ends(team, outside):
    recipe = Recipe.load(str(team.folder / "desk.yaml"), team.standing).on("local")
    result = GraphRun(recipe, str(team.root), "1", team.folder).run()
    assert (result.outcome, len(result.published)) == ("promoted", 3)
    assert outside.production() == address(team, result.summary())


def test_the_component_publishes_for_a_users_own_pipeline(team, outside):
    first = team.run(1, "publish=false")
    outputs = run_component("publish", root=str(team.root), settings=json.dumps(outside.settings))
    assert (outputs.values["Output"], outside.production()) == ("yes", address(team, first))
    outside.networks["mlflow"].go_away()
    assert run_component("publish", root=str(team.root), settings=json.dumps(outside.settings)).values["Output"] == "no"
    with pytest.raises(InputError, match=r"Unknown setting 'ksevre'\. Did you mean 'kserve'"):
        component(root="root", settings='{"ksevre": {}}')
    leaking = {"kserve": {"name": "desk", "predictor": {"model": {"env": [{"name": "HF_TOKEN", "value": "hunter2"}]}}}}
    with pytest.raises(InputError, match="whose credentials the root would show"):
        run_component("publish", root=str(team.root), settings=json.dumps(leaking))


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("mlflow:", "publish.mlflow: 'url' is required"),
        ("mlflow: {url: 'http://ann:hunter2@mlflow'}", "an http(s) address with no password or query"),
        ("mlflow: http://mlflow", "`publish.mlflow` must hold settings"),
        ("mlflow: {url: 'http://mlflow', alias: latest}", "MLflow takes no such alias"),
        ("ml_flow: {}", "Did you mean 'mlflow'?"),
        ("kserve: {name: Desk}", "it should be a name such as help-desk"),
        ("kserve: {predictor: {model: {env: [{name: HF_TOKEN, value: hunter2}]}}}", "whose credentials the root would"),
        ("kserve: {predictor: {model: {args: [--model_id, org/base]}}}", "has --model_id"),
        ("kserve:", "KServe cannot read a local folder"),
        ("mlflow: {url: 'http://mlflow'}", "MLflow registers no model in a local folder"),
    ],
)
def test_what_could_never_be_published_is_refused_before_anything_is_trained(team, section, message):
    recipe = team.folder / "desk.yaml"
    recipe.write_text(recipe.read_text() + yaml.safe_dump({"publish": yaml.safe_load(section)}))
    for command in ("check", "run"):
        ended = team(command, recipe)
        assert (ended.code, message in ended.err, "hunter2" in ended.err, team.made) == (2, True, False, []), ended.err
