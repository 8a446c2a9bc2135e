import errno
import json
import os
import time

import pytest
import torch

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.cache.images import CachedImages, Cropped
from storage.collection.loading import load_collection
from storage.fs import lock
from storage.fs.paths import DamagedFile, StorageError, StoragePath, redact, resolve_path
from storage.workspace.checkpoints import BackgroundWriter, load_checkpoint, save_checkpoint
from storage.workspace.layout import Workspace
from storage.workspace.trial_folder import TrialFolder


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "workspace.json").write_text('{"format": 99}')
    with pytest.raises(BadInput, match="format version 99"):
        Workspace.open(str(tmp_path))


def test_a_users_own_report_folder_is_not_taken_over(tmp_path):
    (tmp_path / "report").mkdir()
    with pytest.raises(BadInput, match="is not a workspace"):
        Workspace.open(str(tmp_path), create=True)


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = StoragePath(str(tmp_path / "a"))
    file.write("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="the disk is full"), BackgroundWriter() as background:
        background.submit(lambda: file.write("new"))
    assert file.read() == b"old"
    assert os.listdir(tmp_path) == ["a"]


def test_paths_as_people_type_them(monkeypatch):
    monkeypatch.setenv("HOME", "/home/x")
    assert [resolve_path(typed, "/s") for typed in ("~/a", "a\\b", "../a/", "file:///a")] == [
        "/home/x/a",
        "/s/a/b",
        "/a",
        "/a",
    ]
    assert resolve_path("../a", "s3://b/c/d") == "s3://b/c/a"
    for bad, message in (
        ("memory://a", "private"),
        ("C:\\a", "Windows path"),
        ("s3://key:secret@b/a", r"s3://\*\*\*@b/a holds"),
    ):
        with pytest.raises(BadInput, match=message):
            resolve_path(bad)
    assert redact("at http://u:p@h/x?token=abc&a=1") == "at http://***@h/x?token=***&a=1"


@pytest.mark.parametrize("suffix", ["pack", "index"])
def test_a_damaged_cache_is_noticed_and_rebuilt(tmp_path, images, suffix):
    collection = load_collection(Source(path=str(images)))
    form = Cropped(16, 0.875, "bicubic")

    def read_all():
        cached = CachedImages(StoragePath(str(tmp_path)), collection.root, form, collection.table[:5])
        cached.cache_missing()
        return [cached[row] for row in range(5)]

    expected = read_all()
    file = next(tmp_path.glob(f"*/*.{suffix}"))
    sound = file.read_bytes()
    file.write_bytes(sound[:40] + bytes([sound[40] ^ 1]) + sound[41:])
    assert read_all() == expected == read_all()
    assert file.read_bytes() == sound


def test_an_image_that_changed_since_the_check_is_not_used(tmp_path, images):
    collection = load_collection(Source(path=str(images)))
    with pytest.raises(StorageError, match="has changed"):
        CachedImages(
            StoragePath(str(tmp_path)),
            collection.root,
            Cropped(16, 1.0, "bicubic"),
            collection.table[:1].assign(digest="0" * 32),
        ).cache_missing()


@pytest.mark.parametrize("text", ["[]", '{"outcome": "complete"}', '{"outcome": '])
def test_a_record_of_the_wrong_shape_is_named(tmp_path, text):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(DamagedFile, match=r"result\.json is damaged"):
        TrialFolder(StoragePath(str(tmp_path))).result()


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_a_damaged_or_foreign_checkpoint_counts_as_none(tmp_path):
    file = StoragePath(str(tmp_path / "c"))
    save_checkpoint(file, {"weights": torch.zeros(5000)})
    sound = file.read()
    assert load_checkpoint(file)["weights"].shape == (5000,)
    for damaged in (sound[:9000], sound[:9000] + b"\1" + sound[9001:]):
        file.write(damaged)
        assert load_checkpoint(file) is None
    save_checkpoint(file, {"weights": Bomb()})
    assert load_checkpoint(file) is None


def test_the_lock_names_a_live_holder_and_ignores_a_dead_one(tmp_path):
    workspace = StoragePath(str(tmp_path))
    file = tmp_path / "lock.json"
    with lock.hold_lock(workspace):
        lease = json.loads(file.read_text())
        with pytest.raises(BadInput, match=f"held by process {os.getpid()}"), lock.hold_lock(workspace):
            pass
        assert json.loads(file.read_text()) == lease
    assert not file.exists()
    elsewhere = {"machine": "another", "host": "another"}
    for change, alive in (
        ({"began": 0}, False),
        (elsewhere, True),
        (elsewhere | {"renewed": time.time() - 999}, False),
    ):
        file.write_text(json.dumps(lease | change))
        assert bool(lock.lock_holder(workspace)) == alive
    with lock.hold_lock(workspace):
        assert lock.lock_holder(workspace)
