"""The manual's links lead somewhere, and its commands, recipes and code are ones that work."""

import importlib
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from kfp_rlhf.components import run_stage
from kfp_rlhf.components.launch import Request
from kfp_rlhf.pipelines.cli import build_app
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.recipe.file import built_in_names
from kfp_rlhf.trainer import Artifact, InputError
from kfp_rlhf.trainer.config import KINDS, STAGES
from kfp_rlhf.trainer.config.bench import BenchSettings
from kfp_rlhf.trainer.data.answers import Answer
from tests import tiny
from tests.manual import pages
from tests.manual.pages import DOCS, EXAMPLES, PAGES, ROOT

COMMANDS = [(page.name, each) for page in PAGES for each in pages.commands_of(page)]
COMMANDS += [(path.name, each) for path in sorted(EXAMPLES.glob("*.*")) for each in pages.commands(path.read_text())]
RECIPES = [(page.name, block) for page in PAGES for block in pages.blocks(page, "yaml")]


def test_the_pages_are_read():
    assert len(COMMANDS) > 40
    assert len(RECIPES) > 4


def test_every_link_and_anchor_leads_somewhere():
    links = [
        (page, token.attrs.get("href") or token.attrs["src"])
        for page in PAGES
        for token in pages.inline(page, "link_open", "image")
    ]

    def leads_somewhere(page, link):
        file, _, anchor = link.partition("#")
        target = (page.parent / file).resolve() if file else page
        return target.exists() and (not anchor or anchor in pages.anchors(target))

    assert len(links) > 100
    assert [(p.name, link) for p, link in links if not link.startswith("http") and not leads_somewhere(p, link)] == []


def test_the_readme_lists_every_page():
    listed = {token.attrs["href"] for token in pages.inline(ROOT / "README.md", "link_open")}
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} - listed == set()


def test_every_page_that_the_source_names_exists():
    files = subprocess.check_output(
        ["git", "grep", "-hoE", r"docs/[a-z-]+\.md", "--", ":!tests/fixtures"], cwd=ROOT, text=True
    )
    assert [name for name in set(files.split()) if not (ROOT / name).exists()] == []


def test_every_file_and_make_target_that_is_named_exists():
    text = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"(?<![\w/.])(?:trainer|components|pipelines|tests|benchmarks|examples|images)/[\w/.-]*\w", text)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert {"test", "quickstart"} <= set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) <= targets


@pytest.mark.parametrize(("page", "arguments"), COMMANDS, ids=[f"{page} {each[0]}" for page, each in COMMANDS])
def test_every_command_parses_and_its_settings_go_together(page, arguments, tmp_path, monkeypatch):
    command, given = arguments[0], pages.parse(arguments)
    values = {name: value for name, value in given.items() if name not in ("as_json", "dry_run", "config", "root")}
    if command in STAGES:
        assert Request.parse(command, values, page).settings.stage == command
    elif command == "bench":
        assert BenchSettings.parse(values, page).model_fields_set == values.keys()
    elif "recipe" in given:
        (tmp_path / "recipe.yaml").write_text(pages.blocks(DOCS / "kubeflow.md", "yaml")[0])
        (tmp_path / "examples").symlink_to(EXAMPLES)
        monkeypatch.chdir(tmp_path)
        assert Recipe.load(given["recipe"], given.get("overrides") or ()).steps


def test_every_command_and_flag_in_the_running_text_exists():
    spans = [(page.name, token.content) for page in PAGES for token in pages.inline(page, "code_inline")]
    commands = {name: pages.flags_of(name) for name in build_app() if not name.startswith("-")}
    known = {"--help"}.union(*commands.values())
    # Those of Argo, of a container engine and of ColossalAI's programs.
    others = {"--parameter", "--build-arg", "--need-optim-ckpt"}
    wrong = []
    for page, span in spans:
        flags = {flag.replace("_", "-") for flag in re.findall(r"(?<!\S)--\w[\w-]*\w(?![\w-])", span)}
        if command := re.match(r"rlhf (\w+)", span):
            wrong += [(page, span)] * (command[1] not in commands or not flags <= commands[command[1]] | {"--help"})
        elif span.startswith("--") and not flags <= known | others:
            wrong.append((page, span))
    assert wrong == []


@pytest.mark.parametrize(("page", "block"), RECIPES, ids=[page for page, _ in RECIPES])
def test_every_recipe_loads_and_so_does_every_part_of_one(page, block, tmp_path):
    rest = {"model": "org/model", "data": {"instructions": "a.jsonl", "preferences": "b.jsonl"}, "reward": None}
    shown = yaml.safe_load(block)
    missing = {} if "model" in shown else {key: value for key, value in rest.items() if key not in shown}
    (tmp_path / "recipe.yaml").write_text(block + yaml.safe_dump(missing) * bool(missing))
    steps = Recipe.load(str(tmp_path / "recipe.yaml")).steps
    sections = {name.removesuffix("_1") if step.is_trial else name for name, step in steps.items()}
    assert sections >= shown.keys() & STAGES.keys()


def test_each_kinds_sample_row_is_prepared_as_that_kind(tmp_path):
    rows = dict(re.findall(r"^\| `(\w+)` \|.*\| `(\{.*\})` \|$", (DOCS / "data.md").read_text(), re.MULTILINE))
    assert rows.keys() == KINDS.keys()
    for kind, row in rows.items():
        (file := tmp_path / f"{kind}.jsonl").write_text(row)
        made = run_stage("prepare", **{kind: [file]}, heldout_fraction=0, output=tmp_path / kind)
        assert made.metrics[kind]["train"] == 1


def test_the_built_in_recipes_are_those_that_are_listed():
    table = (DOCS / "recipes.md").read_text().partition("## Built-in recipes")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `([\w-]+)`", table, re.MULTILINE)) == built_in_names()


def test_the_messages_that_troubleshooting_quotes_are_ours():
    source = "".join(path.read_text() for layer in ("trainer", "components") for path in (ROOT / layer).rglob("*.py"))
    quotes = re.findall(r'"([^"]+)"', (DOCS / "troubleshooting.md").read_text())
    assert len(quotes) > 10
    assert [quote for quote in quotes if quote not in source] == []


@pytest.mark.slow
def test_the_stages_commands_run_one_after_another(rlhf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "chats.jsonl", tiny.conversations(24))
    rows = ["prompt,chosen,rejected", *(",".join(pair.values()) for pair in tiny.pairs(24))]
    (tmp_path / "votes.csv").write_text("\n".join(rows))
    lines = {}
    for arguments in pages.commands_of(DOCS / "stages.md"):
        small = ["--max-new-tokens=4"] * (arguments[0] in ("ppo", "evaluate", "generate"))
        ended = rlhf(*shlex.split(re.sub(r"HuggingFaceTB/\S+", "builtin://tiny-llama", shlex.join(arguments))), *small)
        assert ended.code == 0, ended.err
        lines[arguments[0]] = ended.out.splitlines()
    assert len(lines["score"]) == 24
    assert Artifact.open("out/evaluation").metrics["prompts"] > 0


FUNCTIONS = ("data.md", "gate.md", "rewards.md", "templates.md")  # Their Python is a user's function.


@pytest.mark.slow
def test_the_python_in_the_manual_runs(rlhf, tmp_path, monkeypatch):
    manual = [page for page in PAGES if page.parent == DOCS and pages.blocks(page, "python")]
    manual = [page for page in manual if page.name not in FUNCTIONS]
    assert [page.name for page in manual] == ["models.md", "moe.md", "python.md"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    offline = pages.commands_of(DOCS / "moe.md")[0]
    assert rlhf(*offline, "--max-steps=1").code == 0
    (tmp_path / "from_the_manual.py").write_text("".join(b for page in manual for b in pages.blocks(page, "python")))
    ran = importlib.import_module("from_the_manual")
    assert (ran.artifact.uri, len(ran.losses)) == (ran.tuned.uri, 3)
    assert (ran.folder / "model.safetensors").is_file()
    assert ran.tune.pipeline_spec.root.dag.tasks.keys() == {"export", "prepare", "sft", "deploy"}
    assert ran.model.config.model_type == "openmoe"


def test_the_functions_in_the_manual_do_what_it_says():
    names = {name: {} for name in FUNCTIONS}
    for name, defined in names.items():
        exec("".join(pages.blocks(DOCS / name, "python")), defined)
    assert [names["rewards.md"]["score"]([], reply, answer="4") for reply in ("It is 4.", "5")] == [1, 0]
    assert names["rewards.md"]["brevity"](completion_ids=[[7] * 50], prompts=[]) == [-0.5]
    vote = {"status": "reviewed", "margin": "-2", "question": "q", "left": "a", "right": "b"}
    assert names["data.md"]["to_pair"](vote) == {"prompt": "q", "chosen": "a", "rejected": "b"}
    assert [case["check"]("It is 24.") for case in names["gate.md"]["cases"]()] == [True, False]
    prompt = [{"role": "user", "content": "Ready?", "tools": [{"function": {"name": "look_up"}}]}]
    calls = [[{"function": {"name": name, "arguments": {}}}] for name in ("look_up", "other")]
    replies = [Answer.of({"role": "assistant", "content": "", "tool_calls": each}) for each in calls]
    assert [names["templates.md"]["score"](prompt, reply) for reply in replies] == [1, 0]


def test_the_public_names_are_those_that_the_manual_states():
    stated = {}
    for module, names in re.findall(r"^\| `(kfp_rlhf\S+)` \|(.*?)\|", (DOCS / "python.md").read_text(), re.M):
        stated.setdefault(module, set()).update(re.findall(r"\w+", names))
    assert stated.keys() == {"kfp_rlhf.components", "kfp_rlhf.trainer"}
    for name, names in stated.items():
        module = importlib.import_module(name)
        assert names == set(module.__all__)
        assert all(callable(getattr(module, each)) for each in names)
        assert not hasattr(module, "anything_else")


def test_the_public_imports_are_light():
    program = "import sys, kfp_rlhf.trainer; from kfp_rlhf.components import run_stage; print(*sys.modules)"
    assert {"torch", "kfp"} & set(subprocess.check_output([sys.executable, "-c", program], text=True).split()) == set()


def test_run_stage_is_the_command_with_keywords(rlhf, tmp_path):
    tiny.write_rows(tmp_path / "a.jsonl", tiny.conversations(8))
    made = run_stage("prepare", instructions=[tmp_path / "a.jsonl"], heldout_fraction=0, output=tmp_path / "out")
    flags = ("--instructions", tmp_path / "a.jsonl", "--heldout-fraction=0", "--output", tmp_path / "out", "--json")
    assert rlhf("prepare", *flags).json == {"uri": made.uri, "reused": True, "metrics": made.metrics}


@pytest.mark.parametrize(
    ("stage", "settings", "message"),
    [("sfft", {}, "Did you mean 'sft'"), ("sft", {"epoch": 1}, "Did you mean 'epochs'"), ("sft", {}, "is required")],
)
def test_run_stage_refuses_bad_input_in_words(stage, settings, message):
    with pytest.raises(InputError, match=message):
        run_stage(stage, **settings)
