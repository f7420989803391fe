import pytest
import torch

from kfp_rlhf.trainer.errors import Damaged, InputError
from kfp_rlhf.trainer.parallel import World, state_files
from kfp_rlhf.trainer.parallel.pieces import Piece
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.manifest import Manifest

VALUES = torch.arange(1000.0)
CUTS = [(0, 300), (300, 300), (300, 1000)]  # The second rank holds nothing.


@pytest.fixture
def saved(monkeypatch):
    """Gives a checkpoint of one tensor from three ranks, in blocks of 10 values, of which a request takes 20."""
    monkeypatch.setattr(state_files, "BLOCK_BYTES", 40)
    monkeypatch.setattr(state_files, "_REQUEST_BYTES", 800)

    def save(place):
        files = {}
        for rank, (start, end) in enumerate(CUTS):
            write = state_files.snapshot([Piece("w", start, VALUES[start:end])], {"updates": 7}, rank)
            files |= {f"model/{name}": entry for name, entry in write(locate(place) / "model").items()}
        manifest = Manifest(stage="sft", stage_version=1, fingerprint="-", settings={}, inputs={}, files=files)
        locate(place).write("manifest.json", manifest.encode())
        return Artifact.open(place)

    return save


def read(checkpoint, start, end, name="w"):
    piece = Piece(name, start, torch.zeros(end - start))
    [copy], counters = state_files.read([piece], checkpoint, "model/", World(0, 1, torch.device("cpu")))
    assert (counters, piece.values.any()) == ({"updates": 7}, False)
    return copy.values


@pytest.mark.parametrize(
    ("start", "end", "values_read"), [(0, 1000, 1000), (10, 20, 10), (9, 21, 30), (295, 301, 20), (999, 1000, 10)]
)
def test_any_run_is_read_as_the_blocks_that_hold_it(saved, place, monkeypatch, start, end, values_read):
    checkpoint, spans = saved(place), []
    kind, real = type(checkpoint.location), type(checkpoint.location).read_range
    monkeypatch.setattr(kind, "read_range", lambda self, name, span: spans.append(span) or real(self, name, span))
    assert read(checkpoint, start, end).equal(VALUES[start:end])
    assert sum(len(span) for span in spans if span.start) == 4 * values_read  # Heads start at 0.
    assert max(len(span) for span in spans if span.start) <= 800


def test_a_wrong_bit_anywhere_in_a_file_is_found(saved, tmp_path):
    checkpoint, path = saved(str(tmp_path)), tmp_path / "model/rank-0.safetensors"
    content = path.read_bytes()
    for index in [*range(0, len(content), 37), len(content) - 1]:
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        with pytest.raises(Damaged, match=r"model/rank-0\.safetensors does not match its SHA-256"):
            read(checkpoint, 0, 1000)


def test_a_file_that_is_cut_short_or_missing_is_named(saved, place):
    checkpoint, name = saved(place), "model/rank-2.safetensors"
    checkpoint.location.write(name, checkpoint.location.read(name)[:-2000])
    with pytest.raises(Damaged, match=f"{name} does not match"):
        read(checkpoint, 990, 1000)
    checkpoint.location.delete([name])
    with pytest.raises(Damaged, match=f"{name} is missing"):
        read(checkpoint, 990, 1000)


@pytest.mark.parametrize(("end", "name"), [(1001, "w"), (10, "other")])
def test_a_sound_checkpoint_that_lacks_a_run_is_refused_and_not_passed_over(saved, tmp_path, end, name):
    with pytest.raises(InputError, match=f"does not hold {name}") as raised:
        read(saved(str(tmp_path)), 0, end, name)
    assert not isinstance(raised.value, Damaged)


def test_a_connection_that_breaks_within_a_range_is_no_damage(saved, s3, proxy, monkeypatch):
    checkpoint, faults = saved(s3), [None, "cut", None, None, "cut", "busy"]
    monkeypatch.setenv("RLHF_OUTAGE_SECONDS", "30")
    proxy.fault = lambda request: faults.pop(0) if faults else None
    assert read(checkpoint, 0, 1000).equal(VALUES)
    assert faults == []
