"""What `rlhf bench` counts. No test here judges a time."""

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from kfp_rlhf.trainer.config.bench import OPT_SIZES
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.skeleton import skeleton
from kfp_rlhf.trainer.tools.bench.flops import Cost
from kfp_rlhf.trainer.tools.bench.models import shape
from tests import oracle
from tests.stages import opened

SMALL = ["--prompt-length=6", "--max-new-tokens=4", "--rollout-size=4", "--batch-size=2"]


@pytest.mark.parametrize("name", OPT_SIZES)
def test_each_size_has_about_the_parameters_that_its_name_says(name):
    named = float(name[:-1]) * {"m": 1e6, "b": 1e9}[name[-1]]
    assert skeleton(AutoModelForCausalLM, shape(name, "model")).num_parameters() == pytest.approx(named, rel=0.12)


@pytest.mark.parametrize("architecture", ["gpt2", "opt", "llama", "qwen3"])
def test_the_flops_are_what_torch_counts_less_the_masked_attention(tiny_model, architecture):
    model, example = LanguageModel.load(opened(tiny_model(architecture))), Example.of([5] * 13, [6] * 7)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(pack([example])).logprobs.sum().backward()
    counted = {str(operation): flops for operation, flops in counter.get_flop_counts()["Global"].items()}
    # Some releases of transformers compute the rotary angles as a product.
    rotary = sum(sum(own.values()) for name, own in counter.get_flop_counts().items() if name.endswith("rotary_emb"))
    attention = (counted.pop("aten.bmm") - rotary) * 21 / 40  # Of 20 x 20 pairs, 20 x 21 / 2 are not masked.
    assert Cost.of(model).learning([example], lora=False) == sum(counted.values()) + attention


def test_a_token_pays_only_for_the_experts_that_it_visits(tiny_model):
    dense, mixture = (Cost.of(LanguageModel.load(opened(tiny_model(name)))) for name in ("mistral", "mixtral"))
    assert mixture.token == dense.token + 2 * 3 * 32 * 64  # One more MLP in each of two layers.


@pytest.mark.slow
def test_it_measures_any_models_shape_on_several_processes(rlhf, tiny_model):
    models = [f"--model={tiny_model('llama')}", f"--critic-model={tiny_model('opt')}"]
    options = ["--nproc=2", "--strategy=fsdp", "--lora-rank=2", "--ptx-coef=0.1", "--offload-inference-models"]
    result = rlhf("bench", *models, *SMALL, *options, "--json").json
    assert result["parameters"]["actor"] == oracle.causal(tiny_model("llama")).num_parameters()
    *phases, total = result["phases"].values()
    assert list(result["phases"]) == ["generation", "scoring", "learning", "total"]
    assert sum(phase["seconds"] for phase in phases) == pytest.approx(total["seconds"])
    assert total["samples_per_second"] * total["seconds"] == pytest.approx(4)
    assert 4 * 7 <= total["tokens_per_second"] * total["seconds"] <= 4 * 10 + 1e-6
    assert total["share_of_peak"] == pytest.approx(total["tflops"] / result["peak_tflops"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=7b"], "There is no size 7b for model. The sizes are 125m, 350m"),
        (["--prompt-length=2000"], "below the 2048 tokens"),
        (["--strategy=naive", "--nproc=2"], "runs one process"),
        (["--strategy=colossalai_gemini", "--precision=fp32"], "only in bf16 or fp16"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_a_model_is_built(rlhf, flags, message):
    code, _, err = rlhf("bench", *flags)
    assert code == 2
    assert message in err
