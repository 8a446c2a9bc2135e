"""No single file ends a command or hangs it, and a flaky server changes nothing."""

import functools
import http.server
import io
import os
import random
import sys
import threading

import numpy as np
import pandas as pd
import pillow_heif
import pytest
from PIL import Image

import orchestrator
from search_spaces.config.study import Source
from storage.collection.loading import load_collection
from storage.runtime import UnusableImage, centre_crop, decode
from tests.support import picture, write_images


def load(path, **source):
    return load_collection(Source(path=str(path), max_excluded=1, **source))


def encoded(image, kind, **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def test_each_awkward_file_is_read_or_listed(tmp_path):
    write_images(tmp_path, [2, 2])
    os.mkfifo(tmp_path / "c0/pipe.jpg")
    (tmp_path / "c0/loop.jpg").symlink_to("loop.jpg")
    (tmp_path / "c0/cut.avif").write_bytes(encoded(picture(0, 7), "AVIF")[:-40])
    picture(0, 8).save(tmp_path / os.fsdecode(b"c0/caf\xe9.png"))
    picture(0, 9).save(tmp_path / "c0/two\nlines.png")
    (tmp_path / "black\\white").mkdir()
    picture(3, 0).save(tmp_path / "black\\white/ 1.png")
    collection = load(tmp_path)
    reasons = dict(collection.excluded.to_numpy())
    assert {"c0/two\nlines.png", "black\\white/ 1.png"} < set(collection.table["image"])
    assert "black\\white" in set(collection.table["label"])
    assert reasons.keys() == {"c0/pipe.jpg", "c0/loop.jpg", "c0/cut.avif", "c0/caf\ufffd.png"}
    assert "not a regular file" in reasons["c0/pipe.jpg"]
    assert "not UTF-8" in reasons["c0/caf\ufffd.png"]


def test_an_ending_in_the_other_case_is_named(tmp_path):
    write_images(tmp_path, [2, 2])
    (tmp_path / "c0/000.png").rename(tmp_path / "c0/000.PNG")
    (tmp_path / "m.csv").write_text("image,label\nc0/000.png,a\nc0/001.png,a\nc1/000.png,b\n")
    assert list(load(tmp_path / "m.csv").excluded["reason"]) == [
        "missing, but there is one that ends in .PNG"
    ]


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    write_images(tmp_path, [2, 2, 2])
    listdir = os.listdir

    def refuse(path):  # permissions would not stop a test that runs as root
        if str(path).endswith("c2"):
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refuse)
    collection = load(tmp_path)
    assert len(collection.table) == 4
    assert collection.excluded.to_numpy().tolist() == [
        ["c2/(all images)", "cannot be read: its folder cannot be listed"]
    ]


def test_damaged_exif_still_turns_the_picture():
    exif = Image.Exif()
    exif[0x010F] = "Maker"
    exif[0x0112] = 6
    data = encoded(Image.new("RGB", (16, 24)), "JPEG", exif=exif).replace(
        b"\x01\x0f\x00\x02", b"\x01\x22\x00\x02"
    )
    assert decode(data).size == (24, 16)


def test_heic_is_read_or_names_its_extra(monkeypatch):
    out = io.BytesIO()
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), (200, 40, 40))).save(out)
    assert np.asarray(decode(out.getvalue(), at_least=8))[10, 10] == pytest.approx((200, 40, 40), abs=6)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnusableImage, match=r"\[heic\] extra"):
        decode(out.getvalue())


def test_a_very_long_image_is_never_resized_as_a_whole(monkeypatch):
    sizes = []
    resize = Image.Image.resize
    monkeypatch.setattr(
        Image.Image,
        "resize",
        lambda image, size, *rest, **more: sizes.append(size) or resize(image, size, *rest, **more),
    )
    line = Image.new("RGB", (100_000, 1))
    line.paste((255, 0, 0), (49_990, 0, 50_010, 1))
    assert (centre_crop(line, 32, 0.875, "bicubic") == (255, 0, 0)).all()
    assert sizes == [(32, 32)]


class FlakyHandler(http.server.SimpleHTTPRequestHandler):
    """Answers a share of the requests with 429, 503 or a dropped connection."""

    def send_head(self):
        fault = self.server.rng.random() / self.server.share if self.server.share else 1
        if fault >= 1:
            return super().send_head()
        self.server.faults += 1
        if fault < 2 / 3:
            self.send_response(429 if fault < 1 / 3 else 503)
            self.send_header("Retry-After", "0")
            self.end_headers()
        return None

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
def test_a_flaky_server_changes_neither_the_split_nor_the_scores(images, tmp_path, run_here, monkeypatch):
    monkeypatch.setattr("storage.fs.retries.FIRST_PAUSE", 0.001)
    monkeypatch.setattr(http.server.ThreadingHTTPServer, "request_queue_size", 128)
    handler = functools.partial(FlakyHandler, directory=images)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        files = sorted(images.glob("*/*"))
        links = [f"http://127.0.0.1:{server.server_port}/{file.parent.name}/{file.name}" for file in files]
        pd.DataFrame({"url": links, "label": [file.parent.name for file in files]}).to_csv(tmp_path / "m.csv")
        model = "{name: test_resnet, weights: random, image_size: 32}"
        experiments = "{a: {method: svm}, b: {training: {max_epochs: 1}}}"
        (tmp_path / "s.yaml").write_text(
            f"collection: m.csv\nsplit: {{test: 3, val: 2}}\nmodel: {model}\nexperiments: {experiments}"
        )
        server.rng = random.Random(0)
        server.faults = 0
        results = []
        for server.share in (0.1, 0):
            study = orchestrator.load_study(tmp_path / "s.yaml", tmp_path / f"w{server.share}")
            results.append(run_here(study).results)
        server.shutdown()
    assert server.faults > 20
    assert len(results[0]) == 2
    pd.testing.assert_frame_equal(*results)
