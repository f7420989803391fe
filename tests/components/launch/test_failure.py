"""The termination message, from the trainer's side."""

import functools
import signal
import subprocess
import sys

import pytest

from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.runtime.failure import FAILURE_FILE_VARIABLE, read_failure, record_failure
from kfp_rlhf.trainer.runtime.handoff import hand_over


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(FAILURE_FILE_VARIABLE, str(tmp_path / "failure"))
    return tmp_path / "failure"


def test_long_messages_from_many_ranks_fit_a_termination_message_and_keep_cause_and_remedy(file):
    for rank in range(8):
        record_failure(InputError(f"Cause {rank}. {'語' * 5000} Remedy."))
    assert file.stat().st_size <= 4096
    error = read_failure(file.read_text())
    assert type(error) is InputError
    assert str(error).startswith("Cause 0.")
    assert str(error).endswith("Remedy.")


@pytest.mark.parametrize(
    ("earlier", "kept"), [(RlhfError("lost a peer"), "killed"), (InputError("bad row"), "bad row")]
)
def test_a_death_noticed_late_replaces_its_consequence_but_not_bad_input(file, earlier, kept):
    record_failure(earlier)
    record_failure(RlhfError("killed"), came_first=True)
    assert str(read_failure(file.read_text())) == kept


@pytest.mark.slow
def test_torchrun_speaks_for_a_worker_that_was_killed(file):
    work = hand_over(functools.partial(signal.raise_signal, signal.SIGKILL))
    torchrun = subprocess.run([sys.executable, "-m", "kfp_rlhf.trainer.torchrun", "sft", work], timeout=120)
    assert torchrun.returncode == 1
    assert "was killed, perhaps for lack of memory" in str(read_failure(file.read_text()))
