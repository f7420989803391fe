import shutil
from dataclasses import replace

import pytest

from kfp_rlhf.trainer.data.split import side, text_key
from kfp_rlhf.trainer.data.trained_prompts import PromptHashes, TrainedPrompts
from kfp_rlhf.trainer.store import MANIFEST, TRAINED_PROMPTS, Artifact
from tests import tiny
from tests.stages import run


def identify(trained, *pairs):
    return trained.identify([PromptHashes.of(tiny.turns(prompt), answer) for prompt, answer in pairs])


def trained_on(*pairs):
    return TrainedPrompts.of_records({"messages": tiny.turns(*pair)} for pair in pairs)


@pytest.mark.parametrize(
    "spelling", ["{n} how do refunds work", "Has parcel {n} left?", "Ahoj, tady {name}. How do refunds work?"]
)
def test_prompts_that_differ_in_something_unmarked_are_one_if_their_answers_agree(spelling):
    rows = [(spelling.format(n=1000 + n, name=name), "Yes, soon.") for n, name in enumerate(["Ada", "Bo", "Cy", "Di"])]
    [(first, seen), (second, _)] = identify(trained_on(*rows[:2]), *rows[2:])
    assert (first == second, seen) == (True, True)
    [(first, seen), (second, _)] = identify(trained_on(), *rows[2:])
    assert (first == second, seen) == (True, False)


@pytest.mark.parametrize(
    "rows",
    [
        [(f"What is {100 + n} + {200 + n % 7}?", f"It is {300 + n + n % 7}.") for n in range(60)],
        [(f"Is {100 + n} even?", ["Yes.", "No."][n % 2]) for n in range(60)],
        [(f"What is the capital of Land{chr(65 + n % 26)}{'x' * (n // 26)}?", f"Town {n}.") for n in range(60)],
        [(f"Spell {1000 + n}.", None) for n in range(60)],
    ],
    ids=["sums", "parity", "names", "no answers"],
)
def test_prompts_whose_answers_do_not_agree_stay_apart(rows):
    found = identify(trained_on(*((prompt, answer or prompt) for prompt, answer in rows[:40])), *rows[39:])
    assert len({number for number, _ in found}) == 21
    assert [seen for _, seen in found] == [True] + [False] * 20


def seen_by(model, prompts):
    found = identify(TrainedPrompts.of_models([model.uri]), *((prompt, None) for prompt in prompts))
    return {prompt for prompt, (_, seen) in zip(prompts, found, strict=True) if seen}


@pytest.fixture
def train(tiny_model, tmp_path):
    def one_step(name, prompts, model=None, **values):
        rows = [{"prompt": prompt, "completion": f"reply to {prompt}"} for prompt in prompts]
        data = tiny.write_rows(tmp_path / f"{name}.jsonl", rows)
        return run("sft", tmp_path / name, model=model or tiny_model("gpt2"), data=data, max_steps=1, **values)

    return one_step


def test_a_model_knows_its_ancestors_prompts_when_they_and_their_data_are_gone(train, tmp_path):
    parent = train("parent", ["cats", "dogs"], heldout_fraction=0)
    child = train("child", ["mice"], parent.uri, heldout_fraction=0)
    shutil.rmtree(parent.uri)
    (tmp_path / "parent.jsonl").unlink()
    assert seen_by(child, ["Hello! Cats.", "mice", "rats"]) == {"Hello! Cats.", "mice"}
    assert b"cats" not in child.read(TRAINED_PROMPTS)


def test_a_model_of_format_1_was_trained_on_what_its_own_split_chose(train, tmp_path):
    prompts = [f"Hi! Question {number}?" for number in range(40)]
    made = train("old", prompts, heldout_fraction=0.5)
    files = {name: entry for name, entry in made.manifest.files.items() if name != TRAINED_PROMPTS}
    made.location.write(MANIFEST, made.manifest.model_copy(update={"files": files}).encode())
    old = replace(made, manifest=Artifact.open(made.uri).manifest)
    assert seen_by(old, prompts) == {prompt for prompt in prompts if side(text_key(prompt), 0.5) == "train"}

    (tmp_path / "old.jsonl").unlink()
    child = train("child", ["mice"], old.uri, heldout_fraction=0)
    assert TrainedPrompts.of_models([child.uri]).unknown == (old.uri,)


def test_an_adapter_has_the_past_of_its_artifact(train):
    made = train("lora", ["cats", "dogs"], heldout_fraction=0, lora_rank=2)
    child = train("child", ["mice"], f"{made.uri}/adapter", heldout_fraction=0)
    assert seen_by(child, ["cats", "mice", "owls"]) == {"cats", "mice"}
