"""A model for use sees the whole frame, and all the levels of a deep image."""

import json
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import orchestrator
from search_spaces.config.training import Augment
from storage.runtime import decode
from storage.tracking.store import import_mlflow
from tests.orchestrator.owner import TINY_FIT
from trainables.data.augment import random_crop

pytestmark = pytest.mark.usefixtures("without_mlflow", "without_page")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frame(has_animal, rng):
    pixels = rng.normal(100, 20, (90, 160, 3))
    pixels[20:70, :25] += 120 * has_animal
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write(draw, ending):
    rng = np.random.default_rng(0)
    for label in (0, 1):
        Path(f"photos/c{label}").mkdir(parents=True)
        for number in range(15):
            draw(label, rng).save(f"photos/c{label}/{number}.{ending}")


def test_fit_sees_an_animal_at_the_edge_of_the_frame():
    write(frame, "png")
    assert orchestrator.fit("photos", "model", **TINY_FIT).class_accuracy == 100


def test_an_adapter_that_is_scored_on_whole_frames_trains_on_them(study, backbones):
    model = {"name": str(backbones / "dinov2"), "eval_crop": "full"}
    cells = orchestrator.plan(
        study({"a": {"grid": {"method": ["adapter", "finetune"]}}}, model=model, training={})
    )
    crops = [
        random_crop(frame(1, np.random.default_rng(0)), 32, Augment(whole=True), random.Random(seed))
        for seed in range(20)
    ]
    assert cells["training.augment.whole"].tolist() == [True, True]
    assert min(np.asarray(crop).mean(axis=2).max() for crop in crops) > 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "lowest", "span", "ending"), [(np.uint16, 0, 200, "png"), (np.float32, 290, 20, "tif")]
)
def test_the_collection_s_own_range_fills_the_scale_and_the_model_remembers_it(dtype, lowest, span, ending):
    write(
        lambda label, rng: Image.fromarray(
            (lowest + span * (0.2 * label + 0.3 * rng.random((40, 40)))).astype(dtype)
        ),
        ending,
    )
    fitted = orchestrator.fit("photos", "model", **TINY_FIT)
    low, high = json.loads(Path("model/config.json").read_text())["longtail"]["pixel_range"]
    files = [f"photos/c{label}/0.{ending}" for label in (0, 1)]
    assert (low, high) == (
        pytest.approx(lowest, abs=span / 10),
        pytest.approx(lowest + span / 2, abs=span / 10),
    )
    assert fitted.class_accuracy == 100
    assert orchestrator.predict("model", *files)["predicted"].tolist() == ["c0", "c1"]
    loaded = import_mlflow().pyfunc.load_model("model", model_config={"allow_paths": True})
    assert loaded.predict(files)["predicted"].tolist() == ["c0", "c1"]


def test_ten_bits_of_colour_in_a_16_bit_file_keep_their_levels():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    row = b"\0" + (4 * np.arange(256)).repeat(3).astype(">u2").tobytes()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 256, 1, 16, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(row)) + chunk(b"IEND", b"")
    assert np.asarray(decode(png, pixel_range=(0, 1020)))[0, :, 1].tolist() == list(range(256))
