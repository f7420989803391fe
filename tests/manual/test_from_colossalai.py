"""docs/from-colossalai.md, against the real flags."""

import json
import re

import pytest
from transformers import AutoTokenizer

from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer import Artifact, InputError
from tests import tiny
from tests.manual import pages

PAGE = pages.DOCS / "from-colossalai.md"
SECTIONS = dict(re.findall(r"^## [^\n]*`rlhf (\w+)`(.*?)(?=^## )", PAGE.read_text(), re.M | re.S))
VALUES = {
    "reward": {"strategy": "naive ddp colossalai_gemini colossalai_zero2", "loss_fn": "log_sig log_exp"},
    "bench": {
        "strategy": " ".join(f"colossalai_{x} colossalai_{x}_cpu" for x in ("gemini", "zero1", "zero2")) + " ddp"
    },
    "moe": {"plugin": "ep ep_zero hybrid"},
}
_PPO_SIZES = "num_episodes max_timesteps update_timesteps train_batch_size experience_batch_size"
OPTIONS = {
    "reward": """strategy model pretrain data_path save_path freeze_layer_ratio need_optim_ckpt max_epochs batch_size
        accumulation_steps max_len lora_rank loss_fn lr""",
    "ppo": f"""prompt_csv_url strategy pretrain save_path need_optim_ckpt {_PPO_SIZES} num_actor_nodes num_critic_nodes
        num_initial_nodes num_reward_nodes num_gpus_per_node""",
    "bench": f"""model critic_model strategy {_PPO_SIZES} max_epochs lora_rank cuda_mem_frac offload_inference_models
        use_kernels ptx_coef""",
    "moe": """model_name plugin zero_stage extra_dp_size pp_size dp_size ep_size microbatch_size precision max_length
        dataset task_name num_epoch batch_size save_interval output_path seed lr weight_decay router_aux_loss_factor
        router_z_loss_factor z_loss_factor label_smoothing load_balance load_balance_interval comm_overlap
        hierarchical_alltoall use_kernel use_layernorm_kernel""",
}


def rows_of(command):
    """The original's options, and our flags for them."""
    same = re.findall(r"`(\w+)`", re.search(r"^The same.*?: (.*?)\.", SECTIONS[command], re.M)[1])
    renamed = re.findall(r"^\| (`.*?) \| (.*?) \|$", SECTIONS[command], re.M)
    return [([option], [f"--{option.replace('_', '-')}"]) for option in same] + [
        (re.findall(r"`(\w+)`", there), re.findall(r"`(--[\w-]+)`", here)) for there, here in renamed
    ]


@pytest.mark.parametrize("command", OPTIONS)
def test_every_option_is_mapped_to_flags_that_its_command_has(command):
    assert sorted(option for there, _ in rows_of(command) for option in there) == sorted(OPTIONS[command].split())
    for _, here in rows_of(command):
        assert here
        assert set(here) <= pages.flags_of(command)


@pytest.mark.parametrize("command", OPTIONS)
def test_an_option_works_as_it_was_spelt_or_is_refused_with_its_name_here(rlhf, command):
    kept = []
    for there, here in rows_of(command):
        for option in there:
            if f"--{option.replace('_', '-')}" in here:
                kept.append(option)
                continue
            code, _, message = rlhf(command, f"--{option}", "1")
            assert code == 2
            assert re.search(rf"ColossalAI's name\. Here, set .*\b{here[0][2:].replace('-', '_')}\b", message)
    choices = {"strategy": "ddp", "plugin": "ep", "precision": "bf16", "loss_fn": "log_exp"}
    assert pages.parse([command, *(f"--{option}={choices.get(option, 1)}" for option in kept)]).keys() == set(kept)


def test_the_originals_values_are_taken():
    listed = [
        (command, option, value)
        for command, options in VALUES.items()
        for option, values in options.items()
        for value in values.split()
    ]
    assert len(listed) == 16
    assert [pages.parse([c, f"--{option}", value])[option] for c, option, value in listed] == [v for *_, v in listed]


def test_a_recipe_gets_the_same_advice():
    with pytest.raises(InputError, match=r"'max_len'\. That is ColossalAI's name\. Here, set max_length"):
        Recipe.load("smoke", ["reward.max_len=64"])


@pytest.mark.slow
def test_the_reward_programs_command_trains_on_its_data_with_its_role_tokens(rlhf, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(pages.EXAMPLES)
    rows = [
        {"query": f"<Human>:{pair['prompt']}<Assistant>:", "response": pair["chosen"], "responses": [pair["rejected"]]}
        for pair in tiny.pairs(24)
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    arguments = pages.commands_of(PAGE)[0]
    for flag, value in {"--model": tiny_model("bloom"), "--nproc": 1, "--strategy": "naive"}.items():
        arguments[arguments.index(flag) + 1] = value
    ended = rlhf(*arguments)
    assert ended.code == 0, ended.err

    tokenizer = AutoTokenizer.from_pretrained(Artifact.open("out/reward").fetch("model/"))
    text = tokenizer.apply_chat_template(tiny.turns("a", "b"), tokenize=False)
    assert text == f"<Human>:a<Assistant>:b{tokenizer.eos_token}"
    assert {"<Human>", "<Assistant>"} <= set(tokenizer.tokenize(text))
