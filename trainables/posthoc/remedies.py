"""Fitting remedies to a finished trial. Every choice is made on validation data."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from search_spaces.hashing import digest
from search_spaces.remedies import taus, to_fit
from storage.fs.paths import StoragePath
from storage.workspace.layout import TrialFolder, write_arrays
from trainables.backbones.timm_backbone import last_layer
from trainables.data.order import class_frequencies
from trainables.inference.features import Extractor
from trainables.inference.model_folder import load_model
from trainables.metrics import class_names, percent, predict_among, restrict, targets_of
from trainables.posthoc import rules
from trainables.posthoc.rules import Head
from trainables.worker import Worker

DECAYS = (1e-2, 1e-3, 1e-4, 1e-5)
Candidates = Iterable[tuple[dict[str, float], Head]]


class Trained:
    """A finished trial, with its features loaded only if a remedy asks for them."""

    def __init__(self, folder: TrialFolder, worker: Worker) -> None:
        self.folder, self.worker = folder, worker
        self.spec, self.images = folder.spec(), folder.images()
        self.model = load_model(folder.model).model
        self.head = Head(*(tensor.to(worker.device, copy=True) for tensor in last_layer(self.model)))
        self.classes = class_names(self.images)
        self.targets = torch.from_numpy(targets_of(self.images, "train")).to(worker.device)
        self._val_targets = targets_of(self.images, "val")
        self._scores = folder.scores()
        self._features: dict[str, Tensor] = {}

    @cached_property
    def _extractor(self) -> Extractor:
        network, cache = self.spec.model, self.folder.cache
        if self.spec.method == "svm":
            return Extractor.starting(network, cache)
        weights = digest((self.folder.model / "model.safetensors").read())
        return Extractor(self.model, network, cache, cache / f"features-{self.spec.id}-{weights}")

    def features(self, part: str) -> Tensor:
        if part not in self._features:
            images = self.images[self.images["split"] == part]
            features = self._extractor.load(images, StoragePath(self.spec.images_root), self.worker)
            self._features[part] = torch.from_numpy(features).to(self.worker.device)
        return self._features[part]

    def scores(self, head: Head, part: str) -> np.ndarray:
        """Score one part with another last layer. If only the bias differs, the stored scores serve."""
        if head.weight is self.head.weight:
            return self._scores[part] + (head.bias - self.head.bias).cpu().numpy()
        return head.scores(self.features(part)).cpu().numpy()

    def val_accuracy(self, head: Head) -> float:
        validated = np.isin(self.classes, self.spec.head) if self.spec.head else None
        scores, targets = restrict(self.scores(head, "val"), self._val_targets, validated)
        return percent(predict_among(scores) == targets) or 0.0


def _logit_adjust(trained: Trained) -> Candidates:
    shares = class_frequencies(np.bincount(trained.targets.cpu()), trained.spec.training.sampling)
    frequencies = torch.from_numpy(shares).to(trained.head.bias)
    for tau in taus("logit_adjust", trained.spec.method):
        yield {"tau": tau}, rules.logit_adjust(trained.head, frequencies, tau)


def _tau_norm(trained: Trained) -> Candidates:
    return (
        ({"tau": tau}, rules.tau_norm(trained.head, tau)) for tau in taus("tau_norm", trained.spec.method)
    )


def _ncm(trained: Trained) -> Candidates:
    yield {}, rules.nearest_class_mean(trained.features("train"), trained.targets, len(trained.classes))


def _crt(trained: Trained) -> Candidates:
    heads = rules.retrain_last_layer(trained.features("train"), trained.targets, len(trained.classes), DECAYS)
    return zip(({"decay": decay} for decay in DECAYS), heads, strict=True)


def _lws(trained: Trained) -> Candidates:
    heads = rules.scale_classes(trained.head, trained.features("train"), trained.targets, DECAYS)
    return zip(({"decay": decay} for decay in DECAYS), heads, strict=True)


# Each yields its candidates from the mildest on, and the first of equals wins.
CANDIDATES: dict[str, Callable[[Trained], Candidates]] = {
    "logit_adjust": _logit_adjust,
    "tau_norm": _tau_norm,
    "ncm": _ncm,
    "crt": _crt,
    "lws": _lws,
}


def fit_remedies(folder: TrialFolder, names: Sequence[str], worker: Worker) -> None:
    """Fit and store those of these remedies that the trial lacks."""
    worker.prepare()
    trained = Trained(folder, worker)
    for name in names:
        if folder.fitted(name) is None:
            fitted = _pick_best(trained) if name == "best" else _fit(trained, name)
            (folder.remedy(name) / "fitted.json").write_json(fitted)


def _fit(trained: Trained, name: str) -> dict[str, object]:
    candidates = list(CANDIDATES[name](trained))
    tried = [choice | {"val_accuracy": trained.val_accuracy(head)} for choice, head in candidates]
    chosen = max(range(len(tried)), key=lambda index: tried[index]["val_accuracy"])
    head, place = candidates[chosen][1], trained.folder.remedy(name)
    write_arrays(
        place / "head.safetensors", {key: value.cpu().numpy() for key, value in head._asdict().items()}
    )
    write_arrays(place / "scores.safetensors", {part: trained.scores(head, part) for part in ("val", "test")})
    if "tau" in tried[0]:  # only for the report's picture of the trade between head and tail
        path = np.stack([predict_among(trained.scores(one, "test")) for _, one in candidates])
        write_arrays(place / "path.safetensors", {"predicted": path.astype(np.int32)})
    return tried[chosen] | {"tried": tried}


def _pick_best(trained: Trained) -> dict[str, object]:
    accuracies = {"none": trained.val_accuracy(trained.head)}
    for name in to_fit("best", trained.spec.method)[:-1]:
        accuracies[name] = (trained.folder.fitted(name) or {})["val_accuracy"]
    picked = max(accuracies, key=accuracies.__getitem__)
    return {"picked": picked, "val_accuracy": accuracies[picked], "tried": accuracies}
