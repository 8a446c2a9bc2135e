"""`longtail fit` from a cold cache, and again after a few more images."""

import shutil
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.measuring import report, run_module
from benchmarks.photos import write_photos
from benchmarks.plain_probe import MODEL
from orchestrator.execution.ray.session import environment
from search_spaces.config.settings import Model
from storage.fs.paths import StoragePath
from trainables.backbones.libraries import describe_backbone, open_backbone

SIZE = 140
NEW_IMAGES = 50


def cold_and_again(scratch: Path, collection: Path | None) -> None:
    """Time `fit` beside the plain script, which makes no estimate, no export and no report."""
    from huggingface_hub.constants import HF_HOME

    source = collection or write_photos(scratch / "photos-80x10", classes=80, images=10, size=(500, 375))
    work = scratch / "fit"
    shutil.rmtree(work, ignore_errors=True)
    photos = Path(shutil.copytree(source, work / "photos"))
    backbone = describe_backbone(Model(name=MODEL), for_training=False)
    open_backbone(backbone).check_weights(StoragePath(str(work)))  # so that no download is timed
    arguments = ["fit", photos, "-o", work / "model", "--workspace", work / "workspace", "--model", MODEL]
    arguments += ["--set", f"model.image_size={SIZE}", "--minutes", 0]

    with environment({"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(work / "user-cache")}):
        plain = run_module("benchmarks.plain_probe", photos, SIZE, scratch=work).seconds
        cold = run_module("orchestrator", *arguments, scratch=work).seconds
        images = _add_images(photos)
        again = run_module("orchestrator", *arguments, scratch=work).seconds
    details = f"{images:,} images at {SIZE} pixels: fit {cold:.1f} s, the plain script {plain:.1f} s"
    report("fit from a cold cache, over the plain script", cold / plain, 1.2, details, at_most=True)
    report(
        f"fit after {NEW_IMAGES} more images, over cold", again / cold, 0.25, f"{again:.1f} s", at_most=True
    )


def _add_images(photos: Path) -> int:
    """Add mirrored copies of some images, and return how many there were before."""
    files = sorted(photos.glob("*/*"))
    for file in files[:: max(1, len(files) // NEW_IMAGES)][:NEW_IMAGES]:
        ImageOps.mirror(Image.open(file).convert("RGB")).save(file.with_name(f"new-{file.stem}.jpg"))
    return len(files)
