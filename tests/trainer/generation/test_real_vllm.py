"""The one test of vLLM itself. It needs a GPU and the extra."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from kfp_rlhf.trainer import Artifact
from tests import tiny
from tests.stages import curve


@pytest.mark.gpu
@pytest.mark.skipif(find_spec("vllm") is None, reason="it needs the vllm extra")
def test_vllm_keeps_up_with_a_policy_that_moves(reward_model, tmp_path):
    model = tiny.build(tmp_path / "model", "llama", hidden_size=256, initializer_range=0.02)  # Heads of 64, for vLLM.
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.conversations(64))
    inputs = ["--model", model, "--reward-model", reward_model(model).uri, "--data", data, "--output", tmp_path / "out"]
    flags = "--rollout-engine vllm --precision bf16 --rollout-size 16 --max-steps 3 --max-new-tokens 8 --lr 1e-3"
    # vLLM starts once in a process.
    subprocess.run([sys.executable, "-m", "kfp_rlhf.pipelines", "ppo", *inputs, *flags.split()], check=True)
    trained = Artifact.open(tmp_path / "out")
    assert max(curve(trained, "engine_gap")) < 0.03
    assert curve(trained, "kl")[-1] > 1  # Over 8 tokens, which is four times the gap that is allowed.
