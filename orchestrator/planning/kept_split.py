"""The split that a study keeps: where it is stored, and which one a collection's images are matched against."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import pandas as pd

from search_spaces.config.keys import from_dict
from search_spaces.config.study import KEPT_SPLIT_ENDING, Columns, Source, Split, StudySettings
from search_spaces.errors import BadInput
from search_spaces.hashing import digest, fingerprint
from search_spaces.related.grouping import Grouping
from search_spaces.splits.kept import as_kept, kept_table
from storage.collection.annotations import read_annotations
from storage.fs.paths import DamagedFile, StoragePath
from storage.fs.tables import parquet_bytes, read_parquet
from storage.workspace.study_folder import StudyFolder

# What classes and groups are. With the `split` keys, these decide which of a study's kept splits applies.
READING_KEYS = ("columns", "level", "group_level", "group_pattern", "find_related", "boxes")
IS_DAMAGED = "draw a new split with `longtail run --resplit`"


@dataclass(frozen=True, eq=False)
class KeptSplit:
    """`table` is as `search_spaces.splits.kept` describes it. A user's manifest has no `scope` or `groupings`."""

    table: pd.DataFrame
    scope: str | None = None
    groupings: tuple[Grouping, ...] = ()
    settings: str = ""  # the key of those that it was drawn under

    @classmethod
    def read(cls, file: StoragePath) -> "KeptSplit":
        try:
            table = read_parquet(file)
        except DamagedFile as damage:
            raise DamagedFile.at(file, damage.finding.partition("(")[2][:-1], IS_DAMAGED) from None
        about, table.attrs = table.attrs, {}
        return cls(
            table,
            about["scope"],
            tuple(from_dict(Grouping, each) for each in about["groupings"]),
            about["settings"],
        )

    def write(self, settings: StudySettings, folder: StudyFolder) -> None:
        table = self.table.copy(deep=False)
        table.attrs = {
            "scope": self.scope,
            "groupings": list(map(asdict, self.groupings)),
            "settings": _settings_key(settings),
        }
        kept_split_file(settings, folder).write(parquet_bytes(table))


def _settings_key(settings: StudySettings) -> str:
    reading = {key: value for key, value in asdict(settings.collection).items() if key in READING_KEYS}
    # Without the defaults, so that a key which a later release adds loses no study its split.
    split = asdict(replace(settings.split, extend=None)).items() - asdict(Split()).items()
    return fingerprint([dict(sorted(split)), reading])


def kept_split_file(settings: StudySettings, folder: StudyFolder) -> StoragePath:
    """Name the file for a study's present settings. Other settings, or another manifest, ask for another split."""
    extend = settings.split.extend
    is_manifest = extend and not extend.endswith(KEPT_SPLIT_ENDING)
    manifest = f"-{digest(_named_file(extend).read())[:8]}" if extend and is_manifest else ""
    return folder.kept_split(_settings_key(settings) + manifest)


def _named_file(url: str) -> StoragePath:
    if not StoragePath(url).exists():
        raise BadInput(f"split.extend: there is no file {url}.")
    return StoragePath(url)


def earlier_split(
    settings: StudySettings, folder: StudyFolder | None = None, resplit: bool = False
) -> KeptSplit | None:
    """Find the split to extend: a kept one that the study names, or its own, or else the manifest that it names.

    With `resplit`, only a manifest counts.
    """
    extend = settings.split.extend
    folder = None if resplit else folder
    if extend and extend.endswith(KEPT_SPLIT_ENDING):
        if not resplit and (named := KeptSplit.read(_named_file(extend))).settings == _settings_key(settings):
            return named
        extend = None
    if folder and (file := kept_split_file(settings, folder)).exists():
        return KeptSplit.read(file)
    if extend:
        columns = Columns(image="image", label="label", split="split")
        source = Source(path=_named_file(extend).url, form="manifest", columns=columns)
        return KeptSplit(as_kept(read_annotations(source).table[["image", "label", "group", "split"]]))
    return _split_of_last_run(settings.split, folder) if folder else None


def _split_of_last_run(split: Split, folder: StudyFolder) -> KeptSplit | None:
    """A study that has kept none yet takes that of the collection which it last ran on, under the same keys."""
    with suppress(DamagedFile):
        if (run := None if folder.has_kept_a_split() else folder.last_run()) and run.collection:
            collection = folder.workspace.collection(run.collection)
            record = collection.record()
            if record and record.split == replace(split, scope=split.scope or record.split.scope):
                table = kept_table(collection.table(), record.split, None)
                return KeptSplit(table, record.split.scope, record.groupings)
    return None
