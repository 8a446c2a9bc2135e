import functools
import http.server
import os
import shutil
import threading

import pandas as pd
import pytest

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.loading import load_collection
from storage.fs.paths import StoragePath
from tests.support import picture, write_images


def reasons(collection):
    return dict(collection.excluded.itertuples(index=False))


def test_each_exclusion_has_its_reason(tmp_path):
    write_images(tmp_path, [4, 4])
    shutil.copy(tmp_path / "c0/000.png", tmp_path / "c0/copy.png")
    shutil.copy(tmp_path / "c0/001.png", tmp_path / "c1/stray.png")
    (tmp_path / "c0/empty.png").touch()
    (tmp_path / "c0/page.png").write_text("<html>")
    (tmp_path / "c0/cut.png").write_bytes((tmp_path / "c0/002.png").read_bytes()[:900])
    rows = [(str(path.relative_to(tmp_path)), path.parent.name) for path in tmp_path.glob("*/*.png")]
    rows += [("c0/gone.png", "c0"), ("c0/x.png", " "), ("c1/000.png", "c0"), ("c1/001.png", "c1")]
    pd.DataFrame(rows, columns=["image", "label"]).to_csv(tmp_path / "m.csv", index=False)
    collection = load_collection(Source(path=str(tmp_path / "m.csv"), max_excluded=0.5))
    found = {image: reason.split(":")[0].split(",")[0] for image, reason in reasons(collection).items()}
    assert found == {
        "c0/001.png": "identical bytes under two labels",
        "c1/stray.png": "identical bytes under two labels",
        "c0/copy.png": "duplicate",
        "c0/empty.png": "empty file",
        "c0/page.png": "not an image",
        "c0/cut.png": "truncated or damaged",
        "c0/gone.png": "missing",
        "c0/x.png": "no label",
        "c1/000.png": "listed under two labels",
        "c1/001.png": "listed again; one row is kept",
    }
    assert len(collection.table) == 6
    with pytest.raises(BadInput, match=f"max_excluded.*{tmp_path}/c0/empty.png: empty file. Repair them"):
        load_collection(Source(path=str(tmp_path / "m.csv")))


def test_of_two_copies_the_held_out_one_stays(tmp_path):
    write_images(tmp_path / "train", [2, 2])
    shutil.copytree(tmp_path / "train/c0", tmp_path / "val/c0")
    assert set(reasons(load_collection(Source(path=str(tmp_path))))) == {
        "train/c0/000.png",
        "train/c0/001.png",
    }


def test_a_rerun_reads_only_what_changed_even_with_the_old_time(tmp_path, monkeypatch):
    source = Source(path=str(write_images(tmp_path / "i", [3, 3], ending="bmp")))
    caches = [StoragePath(str(tmp_path / "cache"))]
    before = load_collection(source, caches=caches).table
    opened = []
    read = StoragePath.read
    file = tmp_path / "i/c1/001.bmp"
    stat = file.stat()
    picture(5, 5).save(file)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    monkeypatch.setattr(StoragePath, "read", lambda path: opened.append(path.name) or read(path))
    after = load_collection(source, caches=caches).table
    assert opened == ["cache", "001.bmp"]
    assert (before["digest"] != after["digest"]).sum() == 1
    (tmp_path / "cache").write_bytes(b"damaged")
    assert load_collection(source, caches=caches).table.equals(after)


def test_images_can_be_urls(tmp_path):
    write_images(tmp_path, [1, 1])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        (tmp_path / "m.csv").write_text(
            f"url,label\n{root}/c0/000.png,a\n{root}/c1/000.png,b\n{root}/gone.png,b\n"
        )
        source = Source(path=str(tmp_path / "m.csv"), max_excluded=0.5)
        caches = [StoragePath(str(tmp_path / "cache"))]
        collection = load_collection(source, caches=caches)
        server.shutdown()
    assert load_collection(source, caches=caches).table.equals(collection.table)  # an outage changes no split
    assert len(collection.table) == 2
    assert reasons(collection) == {f"{root}/gone.png": "missing"}
