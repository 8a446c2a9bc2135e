"""Where a backbone's files come from: a Hugging Face repository or a folder. Only JSON and safetensors are read."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from search_spaces.config.settings import Model
from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath, resolve_path
from trainables.backbones.weights import describe_weights

REPOSITORY = re.compile(r"(?:hf[-_]hub:)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>.+))?")
FOLDER_PREFIX = "local-dir:"
# In order of preference: open_clip's repositories often have a config.json for transformers as well.
CONFIG_NAMES = ("open_clip_config.json", "config.json")


class Unreachable(BadInput):
    """A file is not in the hub's cache, and the hub does not answer."""


class ModelSource(ABC):
    """The files of one published or saved model."""

    @abstractmethod
    def file(self, name: str) -> StoragePath | None:
        """Return a file, or nothing if the model has none of that name."""

    def configuration(self) -> tuple[str, dict[str, Any]]:
        """Return the name and the contents of the file that describes the network."""
        for name in self._config_names():
            config = self.read_json(name)
            if isinstance(config, dict):
                return name, config
        raise BadInput(
            f"model.name: {self} has no {' or '.join(CONFIG_NAMES)}, so it is no model. Check the name."
        )

    def _config_names(self) -> list[str]:
        return list(CONFIG_NAMES)

    def read_json(self, name: str) -> Any:
        file = self.file(name)
        return file.read_json("download it again") if file else None

    def weights_file(self, name: str) -> StoragePath:
        file = self.file(name)
        if file is None:
            raise BadInput(
                f"model.name: {self} has no {name}. Longtail unpickles nothing, and reads no sharded weights: "
                "save the model's weights in one safetensors file of that name."
            )
        return file

    @abstractmethod
    def origin(self, model: Model, architecture: str, weights_name: str) -> dict[str, Any]:
        """Return the fields of a `BackboneSpec` that say which weights it starts from."""

    def spec(
        self, model: Model, architecture: str, weights_name: str, own_size: int, **fields: Any
    ) -> BackboneSpec:
        """Put together the settings, this source, and the `fields` that a library found in its files."""
        image_size = model.image_size or own_size
        fields |= {"mean": tuple(fields["mean"]), "std": tuple(fields["std"])}
        return BackboneSpec(
            image_size=image_size,
            source_size=model.source_size or 2 * image_size,
            eval_crop=model.eval_crop,
            **self.origin(model, architecture, weights_name),
            **fields,
        )


@dataclass(frozen=True)
class ModelFolder(ModelSource):
    """A model in a folder. Its weights count by their digest, so the folder may move."""

    path: StoragePath

    def __str__(self) -> str:
        return str(self.path)

    def file(self, name: str) -> StoragePath | None:
        return self.path / name if (self.path / name).is_file() else None

    def origin(self, model: Model, architecture: str, weights_name: str) -> dict[str, Any]:
        setting = self.weights_file(weights_name).url if model.weights == "pretrained" else model.weights
        weights, weights_file = describe_weights(setting)
        return {"name": architecture, "weights": weights, "weights_file": weights_file}


@dataclass
class HubRepository(ModelSource):
    """A model on the Hugging Face hub. The hub is asked only for what its cache on this machine cannot tell."""

    id: str
    # Once a file has been found, this is the commit that it came from, so that all come from one.
    revision: str | None = None

    def __str__(self) -> str:
        return f"huggingface.co/{self.id}"

    def _look_in_cache(self, name: str) -> object:
        """Return a path; or None if the cache does not know; or anything else if the file is known not to exist."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.id, name, revision=self.revision)

    def _config_names(self) -> list[str]:
        return sorted(CONFIG_NAMES, key=lambda name: not isinstance(self._look_in_cache(name), str))

    def file(self, name: str) -> StoragePath | None:
        path = self._look_in_cache(name) or self._download(name)
        if not isinstance(path, str):
            return None
        self.revision = Path(path).parent.name
        return StoragePath(Path(path).as_posix())

    def _download(self, name: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return hf_hub_download(self.id, name, revision=self.revision)
        except errors.LocalEntryNotFoundError as error:
            # A mirror answers with a plain status, which the client does not tell from a failure to connect.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status == 404:
                return None
            answer = f"answers with status {status}" if status else "cannot be reached"
            raise Unreachable(
                f"model.name: {self.id} is no folder, it is not in this machine's cache, and huggingface.co "
                f"{answer}. Check the name and the connection, or give the model's folder."
            ) from None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise BadInput(
                f"model.name: {self.id} is no folder, and {self} does not give its {name} ({type(error).__name__}). "
                "Check the name and the revision. A private or gated model needs `hf auth login`."
            ) from None

    def origin(self, model: Model, architecture: str, weights_name: str) -> dict[str, Any]:
        weights, weights_file = describe_weights(model.weights)
        return {"name": self.id, "revision": self.revision, "weights": weights, "weights_file": weights_file}


def find_source(name: str, base: str) -> ModelSource | None:
    """Find what `model.name` names, with paths starting from `base`. A timm name has no source."""
    repository = REPOSITORY.fullmatch(name)
    if not name.startswith(("hf-hub:", "hf_hub:")):
        folder = StoragePath(resolve_path(name.removeprefix(FOLDER_PREFIX), base))
        if any((folder / config).is_file() for config in CONFIG_NAMES):
            return ModelFolder(folder)
        if not repository and re.search(r"[/\\:]", name):
            raise BadInput(
                f"model.name: there is no {' or '.join(CONFIG_NAMES)} in {folder}. Give a model's folder."
            )
    elif not repository:
        raise BadInput(f"model.name: write a repository as hf-hub:owner/name, not as {name}.")
    return HubRepository(repository["id"], repository["revision"]) if repository else None
