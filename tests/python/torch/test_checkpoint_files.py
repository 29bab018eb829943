"""Damage, interruptions and rivals in a directory of checkpoints, on disk and on object stores.

No job runs here. A `Saver` stands for a replica of one rank whose state is its step.
"""

import json
import logging
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fsspec.registry import known_implementations

import storage
from lightship import StateError, UsageError
from lightship.torch import Checkpoints, _checkpoint_manifest, _checkpoint_objects
from lightship.torch import _checkpoint_tensors as tensors
from lightship.torch._checkpoints import Checkpointer
from lightship.torch._layout import Layout
from lightship.torch._model import Model
from lightship.torch._pieces import Piece
from lightship.torch._training_state import TrainingState

MANIFEST, INDEX, DATA = "lightship.json", ".metadata", "__0_0.distcp"


@pytest.fixture(params=["disk", "memory", *storage.S3])
def place(request, tmp_path):
    return storage.Place(storage.new_url(request.param, tmp_path))


class Saver:
    def __init__(self, url, epoch=1, **settings):
        self.value = self.progress = None
        self.position = SimpleNamespace(
            replica="r", rank=0, ranks_per_replica=1, epoch=epoch, is_primary=True, outcome=None
        )
        progress = Piece(lambda: {"at": self.position.step}, lambda p: setattr(self, "progress", p))
        layout = Layout(Model(torch.nn.Identity()), None)
        layout.attach(self.position)
        self.state = TrainingState(lambda *_, **__: None, progress, layout)
        self.state.register("value", save=lambda: self.value, load=self._load)
        self.checkpointer = Checkpointer(Checkpoints(url, every=1, **settings))

    def _load(self, value):
        self.value = value

    def resume(self):
        """The step that it has loaded, or None."""
        self.value = self.progress = None
        self.checkpointer.resume(self.position, self.state)
        if self.value is None:
            return None
        assert self.value.tolist() == [self.progress["at"]] * 3
        return self.progress["at"]

    def save(self, *steps, how="save", value=None):
        for step in steps:
            self.position.step = self.position.committed_step = step
            self.value = torch.full((3,), step) if value is None else value
            getattr(self.checkpointer, how)(self.position, self.state)
        return self


def folder(step):
    return f"step-{step:08}"


def steps_in(place):
    """Fails if there is anything but checkpoints."""
    return [int(name.removeprefix("step-").partition(".")[0]) for name in place.names()]


def warnings(caplog):
    found = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    caplog.clear()
    return found


def before(monkeypatch, owner, name, action, times=1):
    """Has `action` run before the next calls of a function, other than those that it makes."""
    original, left = getattr(owner, name), [times]

    def hooked(*arguments, **keywords):
        if count := left[0]:
            left[0] = 0
            action()
            left[0] = count - 1
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, hooked)


class Death(BaseException):
    """Ends a save as a kill does, with no tidying."""


def die():
    raise Death


def test_every_changed_byte_is_noticed_before_anything_is_unpickled(place, monkeypatch):
    saver = Saver(place.url).save(1)
    assert place.names(folder(1)) == [INDEX, DATA, MANIFEST]
    monkeypatch.setattr(tensors.Reader, "__init__", lambda *_, **__: die())
    monkeypatch.setattr(logging.getLogger("lightship"), "disabled", True)
    for name in (INDEX, DATA, MANIFEST):
        path = f"{folder(1)}/{name}"
        size = len(place.read(path))
        # Memory is the one place that is quick enough for them all.
        for offset in range(0, size, 1 if place.url.startswith("memory") else 199):
            bits = 1 << offset % 8
            place.flip(path, offset, bits)
            with pytest.raises(StateError, match=f"cannot read .*{name} is damaged"):
                saver.resume()
            place.flip(path, offset, bits)
    monkeypatch.undo()
    assert saver.resume() == 1


def test_no_value_of_any_byte_gets_a_manifest_accepted_or_taken_for_a_later_layout(tmp_path):
    Saver(tmp_path).save(1)
    content = (tmp_path / folder(1) / MANIFEST).read_bytes()
    for offset in range(len(content)):
        for byte in set(b'0123456789 \t\n",.-e}\0\xff') - {content[offset]}:
            with pytest.raises(OSError, match="is damaged"):
                changed = content[:offset] + bytes([byte]) + content[offset + 1 :]
                _checkpoint_manifest.decode(changed, "here")


@pytest.mark.parametrize("harm", ["remove", "empty", "extend"])
@pytest.mark.parametrize("name", [MANIFEST, INDEX, DATA])
def test_a_missing_or_resized_file_is_never_a_fresh_start(place, caplog, name, harm):
    def spoil(step):
        path = f"{folder(step)}/{name}"
        if harm == "remove":
            return place.delete(path)
        return place.write(path, b"" if harm == "empty" else place.read(path) + b"\n")

    saver = Saver(place.url).save(1, 2)
    spoil(2)
    assert saver.resume() == 1
    (warning,) = warnings(caplog)
    assert folder(2) in warning and name in warning
    spoil(1)
    with pytest.raises(StateError, match="remove them to start afresh"):
        saver.resume()


def test_the_remains_of_a_removal_are_no_fresh_start(place):
    saver = Saver(place.url)
    place.write(".removing-4-0", b"")
    with pytest.raises(StateError, match="has no checkpoint"):
        saver.resume()


@pytest.mark.parametrize("damaged", [2, 3])
def test_a_damaged_checkpoint_does_not_count_for_keep(place, damaged):
    Saver(place.url).save(1, 2, 3)
    place.flip(f"{folder(damaged)}/{DATA}")
    saver = Saver(place.url, keep=3)
    saver.resume()

    saver.save(4)
    assert steps_in(place) == [1, 2, 3, 4]
    saver.save(5, 6)
    assert steps_in(place) == [4, 5, 6]


def test_rotation_reads_no_tensors_that_the_replica_wrote_itself(place, monkeypatch):
    monkeypatch.setattr(_checkpoint_manifest, "check_hashes", lambda *_: die())
    Saver(place.url, keep=2).save(1, 2, 3, 4)
    assert steps_in(place) == [3, 4]


@pytest.mark.parametrize("how", ["save", "rescue"])
def test_a_damaged_checkpoint_is_replaced_when_its_step_comes_again(place, caplog, how):
    Saver(place.url).save(1, 2)
    place.flip(f"{folder(2)}/{DATA}")
    saver = Saver(place.url)
    assert saver.resume() == 1
    saver.save(2, how=how)
    caplog.clear()
    assert Saver(place.url).resume() == 2
    assert steps_in(place) == [1, 2] and not warnings(caplog)


@pytest.mark.parametrize("older", [[], [1]])
@pytest.mark.parametrize("moment", ["write", "write_index", "publish"])
def test_an_interrupted_save_is_no_damage(place, monkeypatch, caplog, older, moment):
    saver = Saver(place.url).save(*older)
    owner = saver.checkpointer._files._directory if moment == "publish" else tensors
    before(monkeypatch, owner, moment, die)
    with pytest.raises(Death):
        saver.save(2)
    again = Saver(place.url)
    assert again.resume() == max(older, default=None)
    again.save(2)
    assert steps_in(place) == [*older, 2]
    assert Saver(place.url).resume() == 2 and not warnings(caplog)


def test_a_removal_that_fails_is_reported_and_is_no_damage(place, monkeypatch, caplog):
    def half(path, *_, **__):
        if path.name.startswith(".removing"):
            (path / INDEX).unlink()
            raise PermissionError("not yours")
        os.rmdir(path)

    def all_but_data(path):
        if path.endswith(DATA):
            raise PermissionError("not yours")
        rm_file(path)

    saver, rm_file = Saver(place.url, keep=1).save(1), place.fs.rm_file
    with monkeypatch.context() as patches:
        patches.setattr(shutil, "rmtree", half)
        if own := getattr(saver.checkpointer._files._directory, "_fs", None):
            patches.setattr(own, "rm_file", all_but_data)
        saver.save(2)
    (warning,) = warnings(caplog)
    assert f"cannot remove {folder(1)}" in warning and "not yours" in warning
    saver.save(3)
    assert steps_in(place) == [3] and not warnings(caplog)


@pytest.mark.parametrize("moment", ["write", "write_index"])
@pytest.mark.parametrize("later", [2, 3])
def test_a_dropped_primary_cannot_spoil_its_successors_checkpoint(
    place, monkeypatch, caplog, moment, later
):
    before(monkeypatch, tensors, moment, lambda: Saver(place.url, epoch=2).save(later))
    with pytest.raises(StateError, match="cannot save step 2"):
        Saver(place.url, epoch=1).save(2, value=torch.zeros(9))
    assert Saver(place.url).resume() == later
    assert steps_in(place) == [later] and not warnings(caplog)


@pytest.mark.parametrize("earlier", [1, 2])
def test_a_dropped_primary_leaves_its_successors_save_under_way(
    place, monkeypatch, caplog, earlier
):
    before(monkeypatch, tensors, "write_index", lambda: Saver(place.url, epoch=1).save(earlier))
    Saver(place.url, epoch=2).save(2)
    assert Saver(place.url).resume() == 2 and not warnings(caplog)


def test_rescuers_take_turns_and_only_the_first_writes(place, monkeypatch):
    writes, write = [], tensors.write
    monkeypatch.setattr(tensors, "write", lambda *given: writes.append(1) or write(*given))
    savers, together = [Saver(place.url) for _ in range(3)], threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda saver: (together.wait(), saver.save(5, how="rescue")), savers))
    assert steps_in(place) == [5] and len(writes) == 1


def test_a_rescuer_that_died_in_its_turn_holds_nobody_up(tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint_objects, "_LEASE", 0.1)
    place = storage.Place(storage.new_url("memory", tmp_path))
    place.write(".turn-00000000000000000001-dead", b"7")
    Saver(place.url).save(5, how="rescue")
    assert steps_in(place) == [5]


@pytest.mark.parametrize(
    "moment", [(_checkpoint_manifest, "fetch"), (tensors.Reader, "fill")], ids=["listed", "checked"]
)
def test_a_checkpoint_that_the_job_rotates_away_is_no_damage(place, monkeypatch, caplog, moment):
    live = Saver(place.url, keep=1).save(1)
    before(monkeypatch, *moment, lambda: live.save(2))
    assert Saver(place.url).resume() == 2 and not warnings(caplog)


def test_a_joiner_that_the_rotation_outruns_counts_on_a_heal(place, monkeypatch, caplog):
    live = Saver(place.url, keep=1).save(10)
    before(monkeypatch, tensors.Reader, "fill", lambda: live.save(live.position.step + 10), 99)
    joiner = Saver(place.url)
    assert joiner.resume() is None and not warnings(caplog)
    joiner.checkpointer.claim_turn(0)
    with pytest.raises(StateError, match="died before it could heal"):
        joiner.checkpointer.claim_turn(1)
    assert joiner.checkpointer.claim_turn(41)


def test_large_state_is_spread_over_files_that_are_all_checked(place, monkeypatch):
    monkeypatch.setattr(tensors, "_BYTES_PER_THREAD", 100)
    generator = torch.Generator().manual_seed(0)
    wide = torch.randn(9, 70, dtype=torch.complex64, generator=generator)
    value = [wide.conj(), wide[2:4, ::3], wide.real.bfloat16().T, torch.ones(0, 2), wide.real > 0]
    saver = Saver(place.url).save(1, value=value)
    saver.checkpointer.resume(saver.position, saver.state)
    assert saver.value is not value
    torch.testing.assert_close(saver.value, value, rtol=0, atol=0)
    files = [name for name in place.names(folder(1)) if name.endswith(".distcp")]
    assert len(files) == 4
    for name in files:
        place.flip(f"{folder(1)}/{name}")
        with pytest.raises(StateError, match=name):
            saver.resume()
        place.flip(f"{folder(1)}/{name}")


def as_layout_1(path):
    manifest = json.loads((path / MANIFEST).read_text())
    (path / MANIFEST).write_text(json.dumps({"version": 1, "step": 1, **manifest["progress"]}))


def test_a_changed_tensor_is_noticed_in_layout_1_too(tmp_path):
    saver = Saver(tmp_path).save(7)
    as_layout_1(tmp_path / folder(7))
    assert saver.resume() == 7
    data = tmp_path / folder(7) / DATA
    data.write_bytes(data.read_bytes().replace((7).to_bytes(8, "little") * 3, bytes(24)))
    with pytest.raises(StateError, match="fails its CRC"):
        saver.resume()


@pytest.mark.parametrize(
    "call", ["pathlib._local\nPosixPath", "a_later_torch\nSomething", "os\nmkdir"]
)
def test_nothing_that_an_index_names_is_imported_or_run(tmp_path, call):
    saver = Saver(tmp_path).save(1)
    as_layout_1(tmp_path / folder(1))
    index, target = tmp_path / folder(1) / INDEX, tmp_path / "made"
    # These opcodes make the call and drop its result.
    index.write_bytes(f"c{call}\n(V{target}\ntR0".encode() + index.read_bytes())
    assert saver.resume() == 1 and not target.exists()


def test_the_index_names_nothing_of_one_python_release(tmp_path):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.partition(".")[0] in ("torch", "builtins")
            return super().find_class(module, name)

    Saver(tmp_path).save(1)
    with (tmp_path / folder(1) / INDEX).open("rb") as index:
        assert "value" in Unpickler(index).load().state_dict_metadata


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    spellings = ["a b", "~/a b/", Path("a b"), f"file://{tmp_path}/a b", f"FILE://{tmp_path}/a b/"]
    for step, spelling in enumerate(spellings, 1):
        Saver(spelling).save(step)
        assert Saver(tmp_path / "a b").resume() == step
    Saver(f"memory://{tmp_path.name}/").save(1)
    assert Saver(f"memory://{tmp_path.name}").resume() == 1


def test_places_that_cannot_work_get_the_remedy(monkeypatch):
    known = {"class": "absent_backend.FileSystem", "err": "Install absent_backend"}
    monkeypatch.setitem(known_implementations, "absent", known)
    for location, remedy in [
        ("absent://bucket/run", "backend for absent:// is missing. Install absent_backend"),
        (Path("memory://bucket/run"), "pass the string 'memory://bucket/run'"),
        ("", "must be a path or a URL"),
        *[("s3://No_Such_Bucket/run", "check that the bucket exists") for _ in storage.S3],
    ]:
        with pytest.raises(UsageError, match=remedy):
            Saver(location)
    with pytest.raises(UsageError, match="must be True or False"):
        Saver("memory://run", background="false")
