"""A study as an expert would script it for Ray Tune: `python -m benchmarks.tune_script STUDY.json FOLDER`.

It has function trainables on reused actors, bf16, channels-last, a fused optimizer, ASHA with Optuna, and MLflow's
callback. Features are computed once for `LinearSVC`. Large JPEGs are decoded at a reduced size, and with `shrink` only
once. A second run skips the trials whose settings and images are the same. It prints the test accuracies as JSON.
"""

import copy
import hashlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from orchestrator.execution.ray.session import (  # stock Ray would ask for a cloud's metadata
    environment,
    ray_session,
)
from storage.tracking.store import import_mlflow
from trainables.backbones.timm_files import pretrained_source
from trainables.worker import cpu_has_bf16

Cell = dict[str, Any]
BATCH = 32


class Photos(Dataset[tuple[Tensor, int]]):
    def __init__(self, cell: Cell, rows: list[tuple[str, int]], augment: bool) -> None:
        size = cell["image_size"]
        self.root, self.rows, self.source_size = Path(cell["root"]), rows, 2 * size
        steps = [
            transforms.Resize(int(size / 0.875), transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(size),
        ]
        if augment:
            steps = [
                transforms.RandomResizedCrop(size, (0.1, 1.0), (0.7, 1.33)),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(brightness=0.125, saturation=0.5),
            ]
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        name, target = self.rows[index]
        return self.transform(_open_reduced(self.root / name, self.source_size)), target


def _open_reduced(file: Path, side: int) -> Image.Image:
    image = Image.open(file)
    image.draft("RGB", (side, side))
    return image.convert("RGB")


def shrink_images(names: set[str], root: Path, folder: Path, side: int) -> None:
    def shrink(name: str) -> None:
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _open_reduced(root / name, side).save(folder / name, quality=95)

    with ThreadPoolExecutor() as pool:
        list(pool.map(shrink, names))


@cache
def _pretrained(name: str) -> Any:
    model = timm.create_model(name, True, num_classes=0, pretrained_cfg_overlay=pretrained_source(name))
    return model.to(memory_format=torch.channels_last)


def _forward(model: Any, images: Tensor) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bf16()):
        outputs: Tensor = model(images.contiguous(memory_format=torch.channels_last))
    return outputs.float()


@torch.inference_mode()
def _outputs(model: Any, cell: Cell, rows: list[tuple[str, int]]) -> np.ndarray:
    model.eval()
    return torch.cat([_forward(model, x) for x, _ in DataLoader(Photos(cell, rows, False), BATCH)]).numpy()


def _accuracy(model: Any, cell: Cell, part: str) -> float:
    predicted = _outputs(model, cell, cell[part]).argmax(axis=1)
    return float(100 * np.mean(predicted == [target for _, target in cell[part]]))


def finetune(cell: Cell, folder: Path) -> dict[str, float]:
    """Train with Longtail's recipe for Inception-v3, keep the best epoch on validation, test it and save it."""
    from ray import tune

    torch.manual_seed(cell["seed"])
    model = copy.deepcopy(_pretrained(cell["model"]))
    model.reset_classifier(cell["classes"])
    for parameter in model.get_classifier().parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), cell["lr"], momentum=0.9, weight_decay=4e-5, fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.94)
    loader = DataLoader(Photos(cell, cell["train"], True), BATCH, shuffle=True)
    best: tuple[float, Any] = (-1.0, None)
    for epoch in range(1, cell["epochs"] + 1):
        model.train()
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.eval()
        for images, targets in loader:
            torch.nn.functional.cross_entropy(_forward(model, images), targets).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        if (accuracy := _accuracy(model, cell, "val")) > best[0]:
            best = accuracy, copy.deepcopy(model.state_dict())
        if epoch < cell["epochs"]:
            tune.report({"val_accuracy": best[0]})
    model.load_state_dict(best[1])
    torch.save(best[1], folder / f"{key_of(cell)}.pt")
    return {"val_accuracy": best[0], "accuracy": _accuracy(model, cell, "test")}


def svm(cell: Cell, folder: Path) -> dict[str, float]:
    """Fit `LinearSVC` at each penalty, and test the best on validation."""
    from sklearn.svm import LinearSVC

    features = np.load(folder / "features.npz")
    row_of = {name: row for row, name in enumerate(features["names"])}
    values = features["values"]
    train, val, test = (
        (values[[row_of[name] for name, _ in cell[part]]], [target for _, target in cell[part]])
        for part in ("train", "val", "test")
    )
    fits = [LinearSVC(C=penalty).fit(*train) for penalty in cell["penalties"]]
    best = max(fits, key=lambda fit: fit.score(*val))
    return {"val_accuracy": 100 * best.score(*val), "accuracy": 100 * best.score(*test)}


def store_features(cells: list[Cell], file: Path) -> None:
    known = dict(zip(*np.load(file).values(), strict=True)) if file.exists() else {}
    if names := sorted(_images_of(cells) - known.keys()):
        values = _outputs(_pretrained(cells[0]["model"]), cells[0], [(name, 0) for name in names])
        known |= zip(names, values, strict=True)
        np.savez(file, names=list(known), values=list(known.values()))


def _images_of(cells: list[Cell]) -> set[str]:
    return {name for cell in cells for part in ("train", "val", "test") for name, _ in cell[part]}


def key_of(cell: Cell) -> str:
    return hashlib.sha256(json.dumps(cell, sort_keys=True).encode()).hexdigest()[:16]


def run_trial(config: dict[str, Any], cells: list[Cell], folder: Path) -> None:
    from ray import tune

    cell = cells[config["cell"]] | {key: value for key, value in config.items() if key != "cell"}
    result = (svm if cell["method"] == "svm" else finetune)(cell, folder)
    (folder / f"{key_of(cell)}.json").write_text(json.dumps(result))
    tune.report(result)


def _tune(cells: list[Cell], folder: Path, space: dict[str, Any], **options: Any) -> Any:
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    mlflow = MLflowLoggerCallback(f"sqlite:///{folder}/mlflow.db", experiment_name="study")
    return tune.Tuner(
        tune.with_parameters(run_trial, cells=cells, folder=folder),
        param_space=space,
        tune_config=tune.TuneConfig(metric="val_accuracy", mode="max", reuse_actors=True, **options),
        run_config=tune.RunConfig(storage_path=str(folder / "tune"), callbacks=[mlflow], verbose=0),
    ).fit()


def search_rate(cell: Cell, search: dict[str, Any], folder: Path) -> float:
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    file = folder / f"{key_of(cell | search)}.json"
    if not file.exists():
        results = _tune(
            [cell],
            folder,
            {"cell": 0, "lr": tune.loguniform(search["low"], search["high"])},
            num_samples=search["trials"],
            search_alg=OptunaSearch(seed=0),
            scheduler=ASHAScheduler(
                max_t=cell["epochs"], grace_period=search["first_rung"], reduction_factor=3
            ),
            max_concurrent_trials=len(os.sched_getaffinity(0)),
        )
        finished = [result for result in results if "accuracy" in result.metrics]
        file.write_text(str(max(finished, key=lambda result: result.metrics["val_accuracy"]).config["lr"]))
    return float(file.read_text())


def main(study: dict[str, Any], folder: Path) -> list[float]:
    folder.mkdir(exist_ok=True)
    cells = study["cells"]
    if study["shrink"]:
        shrink_images(_images_of(cells), Path(cells[0]["root"]), folder / "small", 2 * cells[0]["image_size"])
        cells = [cell | {"root": str(folder / "small")} for cell in cells]
    store_features([cell for cell in cells if cell["method"] == "svm"], folder / "features.npz")
    import_mlflow()
    importable = environment({"PYTHONPATH": str(Path(__file__).parents[1])})  # by Ray's workers
    with importable, ray_session(None, folder / "ray.log", for_ray_train=False):
        from ray import tune

        rate = search_rate(next(cell for cell in cells if cell["lr"] is None), study["search"], folder)
        cells = [cell | {"lr": cell["lr"] or rate} for cell in cells]
        lacking = [cell for cell in cells if not (folder / f"{key_of(cell)}.json").exists()]
        lacking.sort(key=lambda cell: (cell["method"] == "svm", -len(cell["train"])))  # the longest first
        if lacking:
            _tune(lacking, folder, {"cell": tune.grid_search(list(range(len(lacking))))})
    return [json.loads((folder / f"{key_of(cell)}.json").read_text())["accuracy"] for cell in cells]


if __name__ == "__main__":
    from benchmarks import (
        tune_script,  # by its name, so that a reused actor keeps the weights that it has loaded
    )

    print(json.dumps(tune_script.main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))))
