import pytest

from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.data.records import Unusable
from kfp_rlhf.trainer.errors import InputError


def numbers(count):
    return Dataset("numbers", ({"number": number} for number in range(count)), lambda row: row["number"])


def test_each_epoch_visits_every_sample_once_in_an_order_of_its_own():
    data = numbers(10)
    batches = [data.batch(step, 4, seed=0) for step in range(1, 7)]
    first, second = [n for batch in batches[:3] for n in batch], [n for batch in batches[3:] for n in batch]
    assert [len(batch) for batch in batches] == [4, 4, 2, 4, 4, 2]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_the_order_comes_from_the_seed_alone():
    assert numbers(50).batch(3, 8, seed=1) == numbers(50).batch(3, 8, seed=1) != numbers(50).batch(3, 8, seed=2)


def test_a_dataset_with_no_usable_row_says_why():
    def refuse(record):
        raise Unusable("prompt_too_long")

    with pytest.raises(InputError, match=r"None of the rows can be used: 3 with a prompt .* raise max_length"):
        Dataset("rows", range(3), refuse).require_rows()
