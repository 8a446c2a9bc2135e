"""`longtail demo`: scikit-learn's digits, written out as an ordinary collection with a study."""

import io

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from orchestrator.rendering import render
from storage.fs.paths import StoragePath, resolve_path
from storage.workspace.layout import Workspace

SIDE = 32


def write_digits(folder: StoragePath) -> None:
    """Write the 1,797 digits (Alpaydin and Kaynak, UCI repository, CC BY 4.0) as a folder per class."""
    digits = load_digits()
    present = {label: set((folder / str(label)).names()) for label in digits.target_names}
    for number, (values, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        name = f"{number:04}.png"
        if name not in present[label]:
            image = Image.fromarray(np.rint(values * 255 / 16).astype(np.uint8))
            encoded = io.BytesIO()
            image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).save(encoded, "PNG")
            (folder / f"{label}/{name}").write(encoded.getvalue())


def write_demo(workspace: str) -> str:
    """Put the digits and their study into the workspace, and return the study file."""
    folder = Workspace.open(resolve_path(workspace), create=True).path
    write_digits(folder / "digits")
    study_file = folder / "demo.yaml"
    if not study_file.exists():
        study_file.write(render("demo.yaml.j2"))
    return study_file.url
