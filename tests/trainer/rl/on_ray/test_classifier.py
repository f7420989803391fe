import pytest
from transformers import AutoModelForSequenceClassification

from tests import tiny
from tests.stages import assert_same_weights, curve, run

pytestmark = pytest.mark.slow


@pytest.mark.invariant(number=41)
@pytest.mark.invariant(number=42)
def test_workers_read_the_named_class_and_an_actor_with_no_choice_rests(ppo, colocated, tmp_path):
    judge = tiny.build(tmp_path / "judge", "llama", auto_class=AutoModelForSequenceClassification, num_labels=3)
    values = {"reward_model": judge, "reward_label": "LABEL_1", "temperature": 1e-4, "lora_rank": 2, "max_steps": 1}
    apart, together = (
        run("ppo", tmp_path / "out", **ppo | values, placement="ray", num_initial_nodes=0),
        colocated(**values),
    )
    for name in ("reward", "value_loss", "skipped"):
        assert curve(apart, name) == pytest.approx(curve(together, name), abs=1e-4)
    assert_same_weights(apart, together, tolerance=0)
