import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.openmoe import OpenMoeConfig, OpenMoeForCausalLM
from kfp_rlhf.trainer.models.openmoe.feedforward import OpenMoeRouter, within_capacity
from tests import openmoe, oracle

ROWS = torch.randint(openmoe.V, (3, 15), generator=torch.Generator().manual_seed(0))
CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.mark.parametrize(("attention", "experts"), [("eager", "eager"), ("sdpa", "grouped_mm"), ("sdpa", "batched_mm")])
def test_the_logits_are_those_of_an_independent_forward_pass(adopted, attention, experts):
    model = AutoModelForCausalLM.from_pretrained(adopted, attn_implementation=attention, experts_implementation=experts)
    output = model(ROWS, output_router_logits=True)
    assert_close(output.logits, openmoe.logits(ROWS), **CLOSE)
    assert [logits.shape for logits in output.router_logits] == [(45, openmoe.E)] * 2


def test_experts_run_as_grouped_products_by_default(adopted, monkeypatch):
    products, grouped = [], torch.nn.functional.grouped_mm
    monkeypatch.setattr("torch.nn.functional.grouped_mm", lambda *a, **k: products.append(a) or grouped(*a, **k))
    AutoModelForCausalLM.from_pretrained(adopted)(ROWS)
    assert len(products) == 4


def test_recomputing_the_layers_gives_the_same_gradients(adopted):
    plain, recomputed = oracle.causal(adopted), AutoModelForCausalLM.from_pretrained(adopted).train()
    getattr(recomputed, "activation_checkpointing_enable", recomputed.gradient_checkpointing_enable)()  # Its two names.
    calls = []
    recomputed.model.layers[1].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    for model in (plain, recomputed):
        model(ROWS, labels=ROWS, output_router_logits=True).loss.backward()
    assert len(calls) == 2
    assert_close([w.grad for w in recomputed.parameters()], [w.grad for w in plain.parameters()], atol=1e-5, rtol=1e-4)
    assert set(plain._no_split_modules) == {type(layer).__name__ for layer in plain.model.layers}


def test_generate_follows_the_full_pass_and_sees_the_start_token(adopted):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(adopted), AutoTokenizer.from_pretrained(adopted)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    padded = tokenizer(["the cat", "a big red dog ran"], padding=True, padding_side="left", return_tensors="pt")
    short = torch.tensor([tokenizer("the cat").input_ids])
    for inputs in (padded, {"input_ids": short}):
        output = model.generate(**inputs, **options)
        ids = output.sequences[:1, -8:]
        assert ids[:, :3].equal(short)
        assert_close(torch.stack(output.logits)[:, 0], openmoe.logits(ids)[0, 2:-1], **CLOSE)


@pytest.mark.parametrize(
    ("size", "layers", "parameters"), [("base", [3, 7, 11], 799_663_104), ("8b", [5, 11, 17, 23], 11_855_046_656)]
)
def test_the_sizes_are_the_published_ones(size, layers, parameters):
    with torch.device("meta"):
        model = OpenMoeForCausalLM(OpenMoeConfig.of_size(size))
    assert [index for index, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "experts")] == layers
    assert model.num_parameters() == parameters


def test_tied_experts_are_chosen_by_the_lowest_index():
    router = OpenMoeRouter(OpenMoeConfig.of_size("8b", hidden_size=1))
    router.weight.data.fill_(1)[:5] = 0
    assert router(torch.ones(1, 1))[2].tolist() == [[5, 6]]


@pytest.mark.parametrize(("factor", "rows"), [(1.25, ROWS), (2.0, ROWS % 2), (0.5, ROWS), (1, ROWS[:1, :7] * 0)])
def test_a_capacity_factor_drops_the_tokens_that_the_original_drops(adopted, factor, rows):
    limited = AutoModelForCausalLM.from_pretrained(adopted, capacity_factor=factor)(rows).logits
    assert_close(limited, openmoe.logits(rows, capacity_factor=factor), **CLOSE)
    assert (limited - openmoe.logits(rows)).abs().max() > 0.01


def test_first_choices_queue_before_second_ones():
    experts = torch.tensor([[1, 0], [1, 0], [0, 2], [0, 2], [0, 1]])
    assert (~within_capacity(experts, num_experts=8, factor=1.0)).nonzero().tolist() == [[1, 1]]


def test_a_capacity_factor_is_refused_among_several_processes(adopted):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model = AutoModelForCausalLM.from_pretrained(adopted, capacity_factor=2.0)
    if torch.distributed.is_initialized():  # An engine in an earlier test has left its group of one.
        torch.distributed.destroy_process_group()
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        with pytest.raises(InputError, match="in one process only"):
            model(ROWS)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_importing_the_package_is_light_and_is_all_that_the_auto_classes_need(adopted, tmp_path):
    oracle.causal(adopted).save_pretrained(tmp_path)
    program = (
        "import sys, kfp_rlhf.trainer; assert not {'torch', 'transformers'} & set(sys.modules)\n"
        "from transformers import AutoModelForCausalLM\n"
        "print(type(AutoModelForCausalLM.from_pretrained(sys.argv[1])).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "OpenMoeForCausalLM\n"
