"""The user's code, and the files among its arguments: read, tried and recorded once each."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np

from search_spaces.config.references import FILE, PLAIN_PATH, plain_texts, referenced
from search_spaces.config.settings import Settings
from search_spaces.config.study import OwnMetric
from search_spaces.errors import BadInput
from search_spaces.hashing import code_reached_by, digest, fingerprint
from search_spaces.metrics import MetricCode
from search_spaces.shapes.subsets import Subset
from search_spaces.trials import Reference, TrialSpec
from storage.fs.paths import StoragePath, resolve_path
from storage.workspace.records import ResolvedInputs
from trainables.backbones.libraries import open_backbone
from trainables.backbones.own_backbone import is_own_network
from trainables.finetune.dry_run import hooks_of, try_own_code
from trainables.named_metrics import try_own_metric
from trainables.own_code import read_source

WRITES_FILES = re.compile(
    r"""\.(save|dump|write|to_csv|to_parquet)\w*\(|open\(.*["'][wax][b+t]*["']|FileHandler"""
)


class OwnCode:
    """With `as_recorded`, all is taken as it was in the `earlier` record, whatever has become of the files."""

    def __init__(self, study_folder: str, earlier: ResolvedInputs, as_recorded: bool) -> None:
        self._study_folder = study_folder
        self._as_recorded = as_recorded
        self._sources = dict(earlier.losses) if as_recorded else {}
        self._hooks = dict(earlier.hooks) if as_recorded else {}
        self._files = dict(earlier.files) if as_recorded else {}
        self._present_digests: dict[str, str] = {}
        self._tried: set[str] = set()

    def _source(self, key: str, use: str, written: object) -> str:
        if (name := fingerprint(written)) not in self._sources:
            self._sources[name] = read_source(key, use.rpartition(":")[0], self._study_folder)
        return self._sources[name]

    def sources(self, settings: Settings) -> dict[str, str]:
        """Return the text of the file of each of the user's classes, by its key."""
        own_classes = settings.training.own_classes if settings.method_info.trains_on_images else {}
        return {
            name: self._source(f"training.{name}", own.use, asdict(own)) for name, own in own_classes.items()
        }

    def hooks(self, settings: Settings) -> tuple[str, ...]:
        """Name the methods of the cell's own recipe."""
        recipe = settings.training.recipe
        source = self.sources(settings).get("recipe")
        if not (recipe and source is not None):
            return ()
        key = fingerprint([recipe.class_name, source])
        if key not in self._hooks:
            self._hooks[key] = hooks_of(recipe, source)
        return self._hooks[key]

    def metrics(self, written: Mapping[str, OwnMetric], select_by: str) -> tuple[MetricCode, ...]:
        """Read the user's metrics. One that has chosen nothing is taken as it is now, if its file is there."""
        codes = []
        for name, metric in written.items():
            source = self._source(f"metrics.{name}", metric.use, metric.use)
            if name != select_by:
                with suppress(BadInput):
                    source = read_source("", metric.use.rpartition(":")[0], self._study_folder)
            codes.append(MetricCode(name=name, source=source, **vars(metric)))
        return tuple(codes)

    def files(self, settings: Settings) -> list[Reference]:
        """Hash the files among a cell's arguments."""
        references = []
        for target in referenced(settings, FILE):
            url = resolve_path(target, self._study_folder)
            if target not in self._files:
                self._files[target] = self._present_digest(url)
            references.append(Reference(kind=FILE, target=target, id=self._files[target], url=url))
        return references + self._plain_paths(settings)

    def _plain_paths(self, settings: Settings) -> list[Reference]:
        """Hash the files that plain arguments name, unless the class may write them: it would then never be done."""
        references = []
        for key, source in self.sources(settings).items():
            for text in (
                () if WRITES_FILES.search(source) else plain_texts(settings.training.own_classes[key])
            ):
                url = os.path.join(self._study_folder, text)
                if not self._as_recorded and os.path.isfile(url):
                    self._files[text] = self._present_digest(url)
                if text in self._files:
                    references.append(Reference(kind=PLAIN_PATH, target=text, id=self._files[text], url=url))
        return references

    def _present_digest(self, url: str) -> str:
        if url not in self._present_digests:
            if not (file := StoragePath(url)).is_file():
                raise BadInput(f"There is no file {file}, which the arguments of your class name.")
            self._present_digests[url] = digest(file.read())
        return self._present_digests[url]

    def try_out(self, spec: TrialSpec, subset: Subset) -> None:
        """Try the metrics once, and the classes once with each backbone and each setting that they work with."""
        if self._as_recorded:
            return
        for metric in spec.measuring.own:
            if metric.name not in self._tried:
                try_own_metric(metric, np.array(subset.counts))
                self._tried.add(metric.name)
        training = spec.training
        model = replace(spec.model, weights="").identity()
        key = fingerprint([str(training.own_classes), str(training.mix), training.classifier, model])
        if training.own_classes and key not in self._tried:
            try_own_code(spec, np.array(subset.counts))
            self._tried.add(key)

    def edited_files(self, settings: Settings, spec: TrialSpec) -> tuple[str, ...]:
        """Name the user's files that are there, and no longer have the contents that a trial ran with."""
        ran = {own.file: getattr(spec, f"{key}_source") for key, own in spec.training.own_classes.items()}
        if is_own_network(settings.model.name):
            ran[settings.model.name.rpartition(":")[0]] = open_backbone(spec.model).config["source"]
        edited = []
        for file, source in ran.items():
            with suppress(BadInput):
                edited += [file] * (read_source("", file, self._study_folder) != source)
        for reference in (each for each in spec.references if each.kind in (FILE, PLAIN_PATH)):
            with suppress(BadInput):
                edited += [reference.target] * (self._present_digest(reference.url) != reference.id)
        for metric in (each for each in spec.measuring.own if each.name == spec.select_by):
            file, _, function = metric.use.rpartition(":")
            with suppress(BadInput, SyntaxError):
                now = code_reached_by(read_source("", file, self._study_folder), function)
                edited += [file] * (now != code_reached_by(metric.source, function))
        return tuple(dict.fromkeys(edited))

    def added_to(self, earlier: ResolvedInputs) -> ResolvedInputs:
        return replace(
            earlier,
            losses=earlier.losses | self._sources,
            hooks=earlier.hooks | self._hooks,
            files=earlier.files | self._files,
        )
