"""From a grid point and a seed to a cell, and to the trial that serves it."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from torch import nn

from search_spaces.config.keys import as_text
from search_spaces.config.settings import Dataset, OwnLoss, Settings
from search_spaces.config.study import GridPoint
from search_spaces.config.validation import ConfigError, with_values
from search_spaces.errors import BadInput, InsufficientData
from search_spaces.remedies import why_not
from search_spaces.shapes.subsets import SplitIndex, Subset
from search_spaces.trials import BackboneSpec, TrialSpec, make_spec, resolve
from storage.fs.paths import StoragePath, decode_text, resolve_path
from trainables.backbones.timm_backbone import describe_network, last_layer_name, outline
from trainables.finetune.losses import check_loss


@dataclass(frozen=True, eq=False)
class Cell:
    """One row of the results. `short` says why it cannot run; `spec` is absent then, and during a search."""

    point: GridPoint
    seed: int
    settings: Settings
    draw: Subset | None = None
    spec: TrialSpec | None = None
    short: str | None = None
    searched: dict[str, Any] = field(default_factory=dict)

    @property
    def workers(self) -> int:
        return self.spec.training.workers if self.spec else 1

    @property
    def at(self) -> str:
        """Say where on its experiment's grid the cell is."""
        values = self.point.grid | self.searched
        return " ".join(f"{key.rpartition('.')[2]}={as_text(value)}" for key, value in values.items())

    def __str__(self) -> str:
        seed = f"seed={self.seed}" if len(self.point.seeds) > 1 else ""
        return " ".join(filter(None, [self.point.experiment, self.at, seed]))


def one_per_trial(cells: Iterable[Cell]) -> list[Cell]:
    """Keep one cell for each trial: of those that share it, the first with the most workers."""
    kept: dict[str, Cell] = {}
    for cell in cells:
        if cell.spec and cell.workers > kept.setdefault(cell.spec.id, cell).workers:
            kept[cell.spec.id] = cell
    return list(kept.values())


class CellMaker:
    """Makes the cells of one study, looking up each network, loss and dataset once."""

    def __init__(self, pool: SplitIndex, folder: str, images_root: StoragePath, collection_id: str) -> None:
        self.pool, self._folder = pool, folder
        self._origin: dict[str, Any] = {"images_root": images_root.url, "collection": collection_id}
        self._networks: dict[str, BackboneSpec] = {}
        self._outlines: dict[str, nn.Module] = {}
        self._draws: dict[Dataset, Subset] = {}
        self._losses: dict[str, str] = {}

    def make(self, point: GridPoint, seed: int, searched: dict[str, Any] | None = None) -> Cell:
        """Make a point's cell, with the values that a search proposed, if any."""
        cell = Cell(point, seed, point.settings, searched=searched or {})
        try:
            settings = with_values(point.settings, searched) if searched else point.settings
            network = self._network(settings)
            cell = replace(cell, settings=(settings := resolve(settings, network)))
            if settings.dataset not in self._draws:
                self._draws[settings.dataset] = self.pool.draw(settings.dataset)
        except (InsufficientData, ConfigError) as lack:
            return replace(cell, short=str(lack))
        draw = self._draws[settings.dataset]
        if reason := why_not(settings.remedy, settings.method):
            return replace(cell, draw=draw, short=reason)
        images = self.pool.images_hash(draw, seed)
        spec = make_spec(settings, seed, network, draw, images, self._loss_source(settings, draw))
        return replace(cell, draw=draw, spec=replace(spec, **self._origin))

    def _network(self, settings: Settings) -> BackboneSpec:
        model, key = settings.model, json.dumps([asdict(settings.model), settings.method])
        if key not in self._networks:
            if model.weights not in ("pretrained", "random"):
                model = replace(model, weights=resolve_path(model.weights, self._folder))
            self._networks[key] = describe_network(model, settings.method)
        network = self._networks[key]
        if last_layer_name(self.outline(network)) is None and (
            settings.method == "svm" or settings.remedy != "none"
        ):
            raise BadInput(
                f"{network.name} does not end in one linear layer, which an SVM and a remedy need."
            )
        return network

    def outline(self, network: BackboneSpec) -> nn.Module:
        """Return the network's model without values."""
        key = json.dumps([network.name, network.args, network.image_size])
        if key not in self._outlines:
            self._outlines[key] = outline(network)
        return self._outlines[key]

    def _loss_source(self, settings: Settings, draw: Subset) -> str | None:
        loss = settings.training.loss
        if settings.method == "svm" or not isinstance(loss, OwnLoss):
            return None
        if (key := json.dumps(asdict(loss))) not in self._losses:
            file = StoragePath(resolve_path(loss.use.rpartition(":")[0], self._folder))
            if file.kind() != "file":
                raise BadInput(f"training.loss: there is no file {file}.")
            self._losses[key] = decode_text(file.read(), file).replace("\r\n", "\n")
            check_loss(settings.training, np.array(draw.counts), self._losses[key])
        return self._losses[key]
