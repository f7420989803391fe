import pytest

from kfp_rlhf.components.launch import Request
from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.errors import InputError

REQUIRED = {"model": "m", "data": "d", "output": "o"}


@pytest.mark.parametrize("stage", ["sft", "moe", "reward"])
@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({}, 2e-5),
        ({"lora_rank": "0"}, 2e-5),
        ({"lora_rank": 8}, 2e-4),
        ({"lora-rank": "8", "lr": None}, 2e-4),
        ({"lora_rank": 8, "lr": 2e-5}, 2e-5),
        ({"lr": "3e-4"}, 3e-4),
    ],
)
def test_the_rate_suits_lora_unless_one_is_given_and_reaches_the_process_that_trains(stage, given, rate):
    settings = Request.parse(stage, REQUIRED | given, "test").settings
    received = STAGES[stage].model_validate_json(settings.model_dump_json(exclude_unset=True))
    assert settings.lr == received.lr == received.fingerprinted()["lr"] == rate
    assert received.fingerprinted() == STAGES[stage].parse(REQUIRED | given | {"lr": rate}, "test").fingerprinted()


@pytest.mark.parametrize("bad", [{"lr": 0}, {"lr": True}, {"lr": "inf"}, {"lora_rank": -1}])
def test_a_bad_rate_or_rank_is_the_only_complaint(bad):
    with pytest.raises(InputError, match=rf"^test: '{min(bad)}' is [^']*('inf')?[^']*$"):
        Request.parse("sft", REQUIRED | bad, "test")
