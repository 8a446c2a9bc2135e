"""The grid as a competent user would script it, from the torchvision, scikit-learn and Ray guides.

`python -m benchmarks.baselines plain|tune CELLS.json` prints each cell's test accuracy as JSON.
"""

import copy
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from trainables.backbones.timm_files import pretrained_source

Cell = dict[str, Any]


def _loader(cell: Cell, part: str, augment: bool, workers: int) -> DataLoader[Any]:
    size = cell["image_size"]
    steps = [
        transforms.Resize(int(size / 0.875), transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(size),
    ]
    if augment:
        crop = transforms.RandomResizedCrop(size, cell["area"], (0.7, 1.33))
        steps = [
            crop,
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(brightness=0.125, saturation=0.5),
        ]
    normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    folder = datasets.ImageFolder(
        cell["root"], transforms.Compose([*steps, transforms.ToTensor(), normalise])
    )
    wanted = {os.path.join(cell["root"], image): cell["labels"].index(label) for image, label in cell[part]}
    rows = [row for row, (path, _) in enumerate(folder.samples) if path in wanted]
    folder.samples = [(path, wanted.get(path, -1)) for path, _ in folder.samples]
    return DataLoader(
        Subset(folder, rows), 32, shuffle=augment, num_workers=workers, persistent_workers=workers > 0
    )


def _model(cell: Cell, classes: int) -> Any:
    torch.manual_seed(cell["seed"])
    source = pretrained_source(cell["model"])  # the cached file, with no call to the hub
    model = timm.create_model(
        cell["model"], pretrained=True, num_classes=classes, pretrained_cfg_overlay=source
    )
    return model.to(memory_format=torch.channels_last)


@torch.no_grad()
def _outputs(model: Any, loader: DataLoader[Any]) -> tuple[np.ndarray, np.ndarray]:
    model.eval()
    outputs, targets = zip(*((model(images), labels) for images, labels in loader), strict=True)
    return torch.cat(outputs).numpy(), torch.cat(targets).numpy()


def _accuracy(model: Any, loader: DataLoader[Any]) -> float:
    scores, targets = _outputs(model, loader)
    return float(100 * (scores.argmax(axis=1) == targets).mean())


def finetune(cell: Cell, workers: int, under_ray: bool = False) -> float:
    """Train, keep the best epoch on validation, and test it."""
    model = _model(cell, len(cell["labels"]))
    train, val, test = (_loader(cell, part, part == "train", workers) for part in ("train", "val", "test"))
    if under_ray:
        import ray.train.torch

        model = ray.train.torch.prepare_model(model)
        train = ray.train.torch.prepare_data_loader(train)
    optimizer = torch.optim.AdamW(model.parameters(), cell["lr"], weight_decay=4e-5)
    best: tuple[float, Any] = (-1.0, None)
    for _ in range(cell["epochs"]):
        model.train()
        for images, labels in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        if (accuracy := _accuracy(model, val)) > best[0]:
            best = accuracy, copy.deepcopy(model.state_dict())
        if under_ray:
            ray.train.report({"val_accuracy": accuracy})
    model.load_state_dict(best[1])
    return _accuracy(model, test)


def svm(cell: Cell, workers: int) -> float:
    """Extract features, fit `LinearSVC` at each penalty, and test the best on validation."""
    from sklearn.svm import LinearSVC

    model = _model(cell, 0)
    train, val, test = (
        _outputs(model, _loader(cell, part, False, workers)) for part in ("train", "val", "test")
    )
    fits = [LinearSVC(C=penalty).fit(*train) for penalty in cell["penalties"]]
    return float(100 * max(fits, key=lambda fit: fit.score(*val)).score(*test))


def plain(cells: list[Cell]) -> list[float]:
    """Run the cells one after another in this process, with a loader worker for each core."""
    workers = len(os.sched_getaffinity(0))
    return [(svm if cell["method"] == "svm" else finetune)(cell, workers) for cell in cells]


def with_tune(cells: list[Cell], scratch: Path) -> list[float]:
    """Run the cells under Tune, each fine-tune in a `TorchTrainer` and each SVM as a plain function."""
    from orchestrator.execution.ray.session import ray_session

    def work(cell: Cell) -> None:
        accuracy = svm(cell, 0) if cell["method"] == "svm" else finetune(cell, 0, under_ray=True)
        (scratch / str(cell["number"])).write_text(str(accuracy))

    def trial(config: dict[str, int]) -> None:
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        cell = cells[config["number"]] | config
        if cell["method"] == "svm":
            return work(cell)
        place = RunConfig(name=f"train-{cell['number']}", storage_path=str(scratch))
        TorchTrainer(
            work, train_loop_config=cell, scaling_config=ScalingConfig(num_workers=1), run_config=place
        ).fit()

    def resources(config: dict[str, int]) -> Any:  # a driver that took a CPU would deadlock two cores
        return tune.PlacementGroupFactory(
            [{"CPU": 1} if cells[config["number"]]["method"] == "svm" else {"memory": 1}]
        )

    with ray_session(None, scratch / "ray.log"):
        from ray import tune

        tune.Tuner(
            tune.with_resources(trial, resources),
            param_space={"number": tune.grid_search(list(range(len(cells))))},
            tune_config=tune.TuneConfig(max_concurrent_trials=len(os.sched_getaffinity(0))),
            run_config=tune.RunConfig(storage_path=str(scratch), verbose=0),
        ).fit()
    return [float((scratch / str(number)).read_text()) for number in range(len(cells))]


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[2]).read_text())
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(plain(given) if sys.argv[1] == "plain" else with_tune(given, Path(temporary))))
