"""A study: its collection, its split and its experiments."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from search_spaces.config.keys import Section, merge, setting
from search_spaces.config.settings import Settings

Form = Literal[
    "folders", "manifest", "nabirds", "coco", "list", "imagenet", "macaulay", "darwin_core", "camtrap_dp"
]


@dataclass(frozen=True, kw_only=True)
class Columns(Section):
    """A manifest's headers, where the usual names do not settle them."""

    image: str | None = setting(None, "The header of the images' paths.")
    label: str | None = setting(None, "The header of the labels.")
    group: str | tuple[str, ...] | None = setting(
        None, "The header of the groups, or a list of them. `none` uses no groups, and looks for none."
    )
    split: str | None = setting(None, "The header of the collection's own split, or `none`.")
    burst: str | None = setting(None, "The header of the bursts' ids, or `none`.")

    @property
    def group_headers(self) -> tuple[str, ...]:
        headers = (self.group,) if isinstance(self.group, str) else self.group or ()
        return () if self.group == "none" else headers


@dataclass(frozen=True, kw_only=True)
class Source(Section):
    """Where a collection is, and how to read it."""

    path: str | None = setting(
        None, "A folder, an annotation file or a bucket's URL. A path starts from the study file."
    )
    train: str | None = setting(None, "In place of `path`: the training part of a published split.")
    val: str | None = setting(None, "The validation part of a published split.")
    test: str | None = setting(None, "The test part of a published split.")
    images_root: str | None = setting(
        None, "What image paths start from; by default the annotations' folder."
    )
    form: Form | None = setting(None, "The collection's form; by default recognised from the path.")
    columns: Columns = setting(Columns, "A manifest's headers.")
    level: int | None = setting(None, "Which folder level holds the classes, counted from 1.", ge=1)
    exclude: str | tuple[str, ...] = setting(
        (), "One or more patterns of files or folders to pass over, such as `*_mask.png` or `drafts`."
    )
    group_level: int | None = setting(None, "Which folder level names the groups, counted from 1.", ge=1)
    group_pattern: str | None = setting(
        None, "A regular expression on an image's path, whose first capture is its group."
    )
    find_related: bool = setting(
        True,
        "Also keep together the images that folders, names, times, pixels or features show to be related.",
    )
    missing: tuple[str, ...] = setting((), "Labels and groups to take as empty, such as `[NA]`.")
    taxonomy: str | None = setting(None, "A table of `label` and its higher ranks.")
    detections: str | None = setting(None, "MegaDetector's JSON. Each animal's box then counts as an image.")
    corrections: str | tuple[str, ...] = setting(
        (), "One or more `corrections.csv`, applied in order. The originals are never changed."
    )
    moved_to: str | tuple[str, ...] = setting(
        (), "One or more folders in which to look for images that are no longer where a correction says."
    )
    duplicates: str | None = setting(
        None, "An audit's `duplicates.csv`. Copies then stay on one side of every split and fold."
    )
    min_confidence: float = setting(0.2, "The least confidence of a detection that is used.", ge=0, le=1)
    boxes: bool = setting(True, "Use the boxes that the annotations have. `false` takes whole frames.")
    max_excluded: float = setting(0.05, "The largest share of the images that may be unusable.", ge=0, le=1)

    @property
    def location(self) -> str:
        """The path that stands for the whole collection in messages."""
        return self.path or self.train or ""

    @property
    def finds_related(self) -> bool:
        return self.find_related and self.columns.group != "none"

    @property
    def correction_files(self) -> tuple[str, ...]:
        return self.listed("corrections")

    def listed(self, key: str) -> tuple[str, ...]:
        """Return the values of a key that takes one or more."""
        paths = getattr(self, key)
        return tuple(filter(None, (paths,) if isinstance(paths, str) else paths))

    def changed_paths(self, change: Callable[[str], str]) -> dict[str, Any]:
        """Apply a function to every path that is set, and return the keys' new values."""
        paths = {key: change(path) for key in SOURCE_PATH_KEYS if (path := getattr(self, key))}
        return paths | {
            key: tuple(map(change, self.listed(key))) for key in SOURCE_LIST_KEYS if self.listed(key)
        }


KEPT_SPLIT_ENDING = ".split.parquet"
# What tables call the test images of the study's own split, beside those of `tests`
MAIN_TEST = "main"
# The keys of `collection` whose value is one path, and those that take several.
SOURCE_PATH_KEYS = ("path", "train", "val", "test", "images_root", "taxonomy", "detections", "duplicates")
SOURCE_LIST_KEYS = ("corrections", "moved_to")


@dataclass(frozen=True, kw_only=True)
class Split(Section):
    """How images are held out."""

    test: int = setting(30, "The test images in each class.", ge=1)
    val: int = setting(
        10, "The validation images in each class. With 0, nothing can be chosen on them.", ge=0
    )
    folds: int | None = setting(
        None,
        "In place of `test`: this many folds by group, so that every image is tested once.",
        ge=2,
        le=100,
    )
    folds_by: Literal["name", "content"] = setting(
        "name",
        "What orders the groups for the folds. With `content`, as in `fit`, renaming files moves none.",
    )
    max_share: float = setting(
        0.5, "The largest share of the groups, or of images without one, that may be held out.", gt=0, le=1
    )
    seed: int = setting(0, "The seed that breaks ties between groups and between images.", ge=0, lt=2**32)
    holdout: Literal["smallest", "random"] = setting("smallest", "Which of a class's groups are held out.")
    scope: Literal["class", "collection"] | None = setting(
        None,
        "Keep a group on one side within each class, or for all classes. By default only photographers are held out "
        "class by class.",
    )
    keep_unused: bool = setting(False, "Add a held-out group's remaining images to its part.")
    source: Literal["drawn", "given"] | None = setting(
        None, "`given` uses the collection's own split. It is the default only if you set `collection.train`."
    )
    extend: str | None = setting(
        None,
        "An earlier split, whose held-out images stay held out: a manifest, or the one that another study keeps.",
    )


@dataclass(frozen=True, kw_only=True)
class Range(Section):
    """The values that a search may give one setting."""

    low: int | float | None = setting(
        None, "The smallest value to try. Two whole numbers give whole numbers, for an argument of your own."
    )
    high: int | float | None = setting(None, "The largest value to try.")
    log: bool = setting(False, "Search on a log scale.")
    choices: tuple[Any, ...] | None = setting(
        None, "In place of `low` and `high`: a list of the values to choose among.", min_length=1
    )


@dataclass(frozen=True, kw_only=True)
class Search(Section):
    """A search that each grid point runs for itself."""

    trials: int = setting(12, "The number of candidates to try at each point of the grid.", ge=1, le=10_000)
    space: dict[str, Range] = setting(
        dict, "The settings to search, each by its dotted key, with `{low, high, log}` or `{choices}`."
    )
    prune: bool | Literal["halving", "median"] = setting(
        True,
        "How poor candidates are ended early. `true` is successive `halving`, or the rule that the search began with.",
    )


@dataclass(frozen=True, kw_only=True)
class PointSearch(Search):
    """One point's search. If it chooses among variants, each may add ranges of its own."""

    by_variant: dict[str, dict[str, Range]] = field(default_factory=dict)

    def space_of(self, variant: str | None) -> dict[str, Range]:
        return self.space | self.by_variant.get(variant or "", {})

    def spaces(self) -> dict[str | None, dict[str, Range]]:
        """Give the whole space of each variant that it chooses among, or else its only one."""
        if "variant" not in self.space:
            return {None: self.space}
        names = self.space["variant"].choices or ()
        return {name: self.space_of(name) | {"variant": Range(choices=(name,))} for name in names}

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(key for space in self.spaces().values() for key in space))


@dataclass(frozen=True, kw_only=True)
class Trust(Section):
    """What a class must reach to be called reliable, and a prediction to be accepted."""

    recall: float = setting(
        80.0,
        "The recall from which a class is reliable, in percent. A value up to 1 is a share.",
        gt=0,
        le=100,
    )
    precision: float = setting(
        80.0, "The precision from which a class is reliable, in percent or as a share.", gt=0, le=100
    )
    accept: float = setting(
        95.0,
        "The precision that triage's accepted predictions must reach, in percent or as a share.",
        gt=0,
        le=100,
    )
    escape: float = setting(
        5.0,
        "The most of a class's images that may be accepted under a wrong name, in percent, averaged over the classes. "
        "Under 1, write the percent sign, as in `0.5%`.",
        gt=0,
        le=100,
    )


@dataclass(frozen=True, kw_only=True)
class Collect(Section):
    """The questions that the forecast answers."""

    budget: int | None = setting(
        None, "How many new images the report plans for; by default a quarter of the training images.", ge=1
    )
    target: float = setting(
        90.0, "The accuracy that the forecast aims at, in percent or as a share.", gt=0, lt=100
    )


@dataclass(frozen=True, kw_only=True)
class Report(Section):
    """How results are broken down."""

    shots: tuple[int, int] = setting(
        (100, 20),
        "Many-shot classes have more training images than the first, and few-shot fewer than the second.",
    )


@dataclass(frozen=True, kw_only=True)
class OwnMetric(Section):
    """A metric that the user wrote."""

    use: str = setting(
        "", "Your function, as `file.py:function`. It is given `scores`, `targets` and `counts`."
    )
    higher_is_better: bool = setting(True, "Whether selection, searches and tables prefer a higher value.")


@dataclass(frozen=True, kw_only=True)
class AsRun(Section):
    """What a run chose for itself. `study-as-run.yaml` has it, so that a repeat gives the very same numbers."""

    threads: int | None = setting(None, "The threads of each CPU trial, unless `--threads` is given.", ge=1)
    other_threads: dict[str, int] = setting(
        dict, "The threads of the trials that had another number, by their ids."
    )
    candidates: dict[str, Any] = setting(dict, "Each search's candidates and its rule, by its id.")


@dataclass(frozen=True, kw_only=True)
class StudySettings(Section):
    """The keys that apply to a whole study."""

    name: str = setting(
        "", "The name of the study and of its MLflow experiment; by default the file's name.", max_length=200
    )
    collection: Source = setting(
        Source, "The labelled images, which every study needs. A plain value stands for `collection.path`."
    )
    workspace: str = setting(
        "", "The folder or bucket for all that the study produces; by default `runs/<name>`."
    )
    tracking_uri: str | None = setting(
        None,
        "The MLflow server, or `sqlite:///` and a path from the study's folder; by default `MLFLOW_TRACKING_URI`, "
        "or else SQLite in a local workspace.",
    )
    split: Split = setting(Split, "How images are held out.")
    seeds: tuple[int, ...] = setting(
        (0,),
        "Each point of a grid runs once at each of these seeds. An experiment may have its own.",
        min_length=1,
    )
    metrics: dict[str, OwnMetric] = setting(
        dict, "Metrics of your own, each as `NAME: {use: file.py:function, higher_is_better: true}`."
    )
    select_by: str | None = setting(
        None,
        "The validation metric that chooses epochs, penalties, candidates and remedies: a built-in one, one of "
        "`metrics`, or `val_loss`. By default `class_accuracy`, but `accuracy` in a workspace that release 0.1 began.",
    )
    tests: dict[str, Source] = setting(
        dict, "More test sets, each as `NAME: COLLECTION`, on which every cell is scored."
    )
    run_first: tuple[str, ...] = setting((), "Experiments to finish before any work on the others begins.")
    trust: Trust = setting(
        Trust, "What a class must reach to be called reliable, and a prediction to be accepted."
    )
    collect: Collect = setting(Collect, "The questions that the forecast answers.")
    report: Report = setting(Report, "How results are broken down.")
    as_run: AsRun = setting(
        AsRun, "What a run chose for itself. Longtail writes this into `study-as-run.yaml`."
    )


@dataclass(frozen=True, kw_only=True)
class GridPoint:
    """One point of an experiment's grid. With a seed, it is a cell."""

    experiment: str
    grid: dict[str, Any]
    settings: Settings
    seeds: tuple[int, ...]
    search: PointSearch | None = None
    # The settings as they were written, without defaults. A search lays its values over these.
    written: dict[str, Any] = field(default_factory=dict)
    variant_keys: tuple[str, ...] = ()  # the settings that its variant's name stands for
    leader: str | None = None  # the experiment whose search gives it values
    number: int = 0  # its place among the study's points
    # What lies under a variant's settings and what over them, for when a search chooses the variant
    layers: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
    variants: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    def written_for(self, searched: dict[str, Any]) -> dict[str, Any]:
        """Give its settings as they were written, under the variant that a search has chosen, if any."""
        if "variant" not in searched:
            return self.written
        return merge(self.layers[0], self.variants[searched["variant"]], self.layers[1])


@dataclass(frozen=True, kw_only=True)
class Study(StudySettings):
    """A study file, checked and expanded. `folder` is what its relative paths start from."""

    points: tuple[GridPoint, ...] = ()
    folder: str = "."
    file: str = "STUDY"  # as a command would name it
    location: str = ""  # that file's full path; empty for a dict
    # Its keys with all overrides applied, from which the same points would come again
    document: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def experiments(self) -> list[str]:
        """The experiments' names, in the file's order."""
        return list(dict.fromkeys(point.experiment for point in self.points))


def as_percent(value: float) -> float:
    """Read a threshold that may have been written as a share."""
    return 100 * value if value <= 1 else value
