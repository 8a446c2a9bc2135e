"""The SVM penalty path against `LinearSVC`, and at the paper's sizes on a GPU."""

import time
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import report
from benchmarks.photos import write_photos
from search_spaces.config.settings import Model, Svm
from search_spaces.config.study import Source
from storage.collection.loading import load_collection
from storage.fs.paths import StoragePath
from trainables.backbones.libraries import describe_backbone
from trainables.inference.features import FeatureExtractor
from trainables.linear.svm_solver import penalty_path
from trainables.metrics import accuracy
from trainables.worker import Worker

PENALTIES = Svm().penalties


def objective(
    features: np.ndarray, targets: np.ndarray, weight: np.ndarray, bias: np.ndarray, penalty: float
) -> float:
    """Compute liblinear's objective, summed over classes, in double precision."""
    weight = weight.astype(float)
    bias = bias.astype(float)
    signs = np.where(targets[:, None] == np.arange(len(weight)), 1, -1)
    slack = np.maximum(0, 1 - signs * (features @ weight.T + bias))
    return float((np.square(weight).sum() + np.square(bias).sum()) / 2 + penalty * np.square(slack).sum())


def on_cpu(scratch: Path, collection: Path | None) -> None:
    """Fit 100 classes of 30 images on one thread each, since liblinear has only one."""
    found = load_collection(
        Source(path=str(collection or write_photos(scratch / "small", 100, 45, (160, 120))))
    )
    table = found.table[found.table["label"].isin(sorted(set(found.table["label"]))[:100])]
    table = table[table.groupby("label").cumcount() < 35]
    is_train = (table.groupby("label").cumcount() < 30).to_numpy()
    _, targets = np.unique(table["label"], return_inverse=True)
    worker = Worker(torch.device("cpu"))
    for name, target in (("resnet18.a1_in1k", 10), ("resnet50.a1_in1k", 5)):
        backbone = describe_backbone(Model(name=name, image_size=112), for_training=False)
        extractor = FeatureExtractor.of_backbone(backbone, StoragePath(str(scratch / "cache")))
        features = extractor.load(table, found.root, worker).numpy()
        torch.set_num_threads(1)
        _compare_solvers(features, targets, is_train, target)
        torch.set_num_threads(worker.threads)


def _compare_solvers(features: np.ndarray, targets: np.ndarray, is_train: np.ndarray, target: float) -> None:
    from sklearn.svm import LinearSVC

    train = features[is_train]
    labels = targets[is_train]
    began = time.perf_counter()
    path = penalty_path(torch.from_numpy(train), torch.from_numpy(labels), PENALTIES, torch.device("cpu"))
    ours = [(weight.numpy(), bias.numpy()) for weight, bias in path]
    our_seconds = time.perf_counter() - began

    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        fits = [LinearSVC(C=penalty).fit(train, labels) for penalty in PENALTIES]
    their_seconds = time.perf_counter() - began
    theirs = [(fit.coef_, fit.intercept_) for fit in fits]

    def best_accuracy(classifiers: list[tuple[np.ndarray, np.ndarray]]) -> float:
        return max(
            accuracy(features[~is_train] @ weight.T + bias, targets[~is_train])
            for weight, bias in classifiers
        )

    gaps = [
        100
        * (objective(train, labels, *our_fit, penalty) / objective(train, labels, *their_fit, penalty) - 1)
        for our_fit, their_fit, penalty in zip(ours, theirs, PENALTIES, strict=True)
    ]
    gap_texts = " ".join(f"{gap:+.4f}%" for gap in gaps)
    details = (
        f"{our_seconds:.1f} s against {their_seconds:.1f} s; objective against theirs {gap_texts} "
        f"(at most +0.1%: {'met' if max(gaps) <= 0.1 else 'MISSED'}); best held-out accuracy "
        f"{best_accuracy(ours):.1f} against {best_accuracy(theirs):.1f}"
    )
    work = f"SVM path on {train.shape[0]:,} × {train.shape[1]:,}, times faster than LinearSVC"
    report(work, their_seconds / our_seconds, target, details)


def on_gpu(scratch: Path, collection: Path | None) -> None:
    """Walk the path at the paper's two largest sizes, on made-up features with overlapping classes."""
    if not torch.cuda.is_available():
        print("SVM on a GPU: not measured, for lack of one")
        return
    for images, classes in ((100_000, 1000), (1_000_000, 100)):
        torch.manual_seed(0)
        targets = torch.arange(images, device="cuda") % classes
        mixing = torch.randn(256, 2048, device="cuda") / 32
        class_means = 0.35 * torch.randn(classes, 256, device="cuda")
        hidden = class_means[targets] + torch.randn(images, 256, device="cuda")
        features = (hidden @ mixing).add_(0.1).relu_()
        del hidden
        torch.cuda.reset_peak_memory_stats()
        times = [time.perf_counter()]
        for weight, _ in penalty_path(features, targets, PENALTIES, features.device):
            weight.sum().item()  # waits for the GPU
            times.append(time.perf_counter())
        by_penalty = ", ".join(f"{seconds:.0f}" for seconds in np.diff(times))
        details = f"{times[-1] - times[0]:.0f} s for the path ({by_penalty} by penalty)"
        work = f"SVM on {images:,} × 2,048 with {classes:,} classes, peak GPU memory over the features' size"
        report(work, torch.cuda.max_memory_allocated() / features.nbytes, None, details)
        del features
