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
from trainables.backbones.timm_backbone import describe_network
from trainables.inference.features import Extractor
from trainables.linear.svm_solver import penalty_path
from trainables.worker import Worker

PENALTIES = Svm().penalties


def objective(
    features: np.ndarray, targets: np.ndarray, weight: np.ndarray, bias: np.ndarray, penalty: float
) -> float:
    """Compute liblinear's objective, summed over classes, in double precision."""
    weight, bias = weight.astype(float), bias.astype(float)
    signs = np.where(targets[:, None] == np.arange(len(weight)), 1, -1)
    slack = np.maximum(0, 1 - signs * (features @ weight.T + bias))
    return float((np.square(weight).sum() + np.square(bias).sum()) / 2 + penalty * np.square(slack).sum())


def on_cpu(scratch: Path, collection: Path | None) -> None:
    """Fit 100 classes of 30 images on one thread each, since liblinear has only one."""
    from sklearn.svm import LinearSVC

    found = load_collection(
        Source(path=str(collection or write_photos(scratch / "small", 100, 45, (160, 120))))
    )
    table = found.table[found.table["label"].isin(sorted(set(found.table["label"]))[:100])]
    table = table[table.groupby("label").cumcount() < 35]
    train, targets = (
        (table.groupby("label").cumcount() < 30).to_numpy(),
        np.unique(table["label"], return_inverse=True)[1],
    )
    threads, cpu = torch.get_num_threads(), torch.device("cpu")
    for name, target in (("resnet18.a1_in1k", 10), ("resnet50.a1_in1k", 5)):
        extractor = Extractor.starting(
            describe_network(Model(name=name, image_size=112), "svm"), StoragePath(str(scratch / "cache"))
        )
        features = extractor.load(table, found.root, Worker(cpu, threads))
        fitted, labels = features[train], targets[train]
        torch.set_num_threads(1)
        began = time.perf_counter()
        path = [
            (w.numpy(), b.numpy())
            for w, b in penalty_path(torch.from_numpy(fitted), torch.from_numpy(labels), PENALTIES, cpu)
        ]
        ours, began = time.perf_counter() - began, time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            fits = [
                (fit.coef_, fit.intercept_)
                for fit in (LinearSVC(C=one).fit(fitted, labels) for one in PENALTIES)
            ]
        theirs = time.perf_counter() - began
        torch.set_num_threads(threads)
        gaps = [
            100 * (objective(fitted, labels, *mine, one) / objective(fitted, labels, *other, one) - 1)
            for mine, other, one in zip(path, fits, PENALTIES, strict=True)
        ]
        best = [
            max(100 * ((features[~train] @ w.T + b).argmax(axis=1) == targets[~train]).mean() for w, b in one)
            for one in (path, fits)
        ]
        details = (
            f"{ours:.1f} s against {theirs:.1f} s; objective against theirs {' '.join(f'{gap:+.4f}%' for gap in gaps)} "
            f"(at most +0.1%: {'met' if max(gaps) <= 0.1 else 'MISSED'}); best held-out accuracy "
            f"{best[0]:.1f} against {best[1]:.1f}"
        )
        report(
            f"SVM path on {fitted.shape[0]:,} × {fitted.shape[1]:,}, times faster than LinearSVC",
            theirs / ours,
            target,
            details,
        )


def on_gpu(scratch: Path, collection: Path | None) -> None:
    """Walk the path at the paper's two largest sizes, on made-up features with overlapping classes."""
    if not torch.cuda.is_available():
        print("SVM on a GPU: not measured, for lack of one")
        return
    for images, classes in ((100_000, 1000), (1_000_000, 100)):
        torch.manual_seed(0)
        targets, mixing = (
            torch.arange(images, device="cuda") % classes,
            torch.randn(256, 2048, device="cuda") / 32,
        )
        hidden = 0.35 * torch.randn(classes, 256, device="cuda")[targets] + torch.randn(
            images, 256, device="cuda"
        )
        features = (hidden @ mixing).add_(0.1).relu_()
        del hidden
        torch.cuda.reset_peak_memory_stats()
        began, times = time.perf_counter(), []
        for weight, _ in penalty_path(features, targets, PENALTIES, features.device):
            weight.sum().item()
            times.append(time.perf_counter() - began)
        details = (
            f"{times[-1]:.0f} s for the path ({', '.join(f'{one:.0f}' for one in np.diff([0, *times]))} by "
            "penalty)"
        )
        work = f"SVM on {images:,} × 2,048 with {classes:,} classes, peak GPU memory over the features' size"
        report(work, torch.cuda.max_memory_allocated() / features.nbytes, None, details)
        del features
