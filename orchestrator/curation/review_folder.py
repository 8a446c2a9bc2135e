"""The folder that `audit`, `select`, `review` and `tally` write: their tables, and the review page."""

from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from orchestrator.curation.review_page import PAGE_FILE, PICTURES_FOLDER, Review, write_review_page
from orchestrator.terminal import progress_bar
from search_spaces.errors import BadInput
from storage.collection.samples import split_sample_name
from storage.fs.checksums import read_checksums
from storage.fs.outputs import is_as_written, real_path, replacing_files_in
from storage.fs.paths import StoragePath, resolve_path
from storage.fs.tables import csv_text


class ReviewFolder:
    """Checks the folder at once, before any work. Files that a user adds there, such as corrections, stay."""

    def __init__(
        self, output: str, table_names: Sequence[str], inputs: Iterable[str | None], force: bool
    ) -> None:
        self.path = StoragePath(resolve_path(output))
        self.page = self.path / PAGE_FILE
        self._force = force
        own_names = (*table_names, PAGE_FILE)
        if self.path.is_file():
            raise BadInput(f"{output} is a file, and is left as it is. Name a folder with -o.")
        recorded = read_checksums(self.path) or {}
        if any(name not in own_names and not name.startswith(f"{PICTURES_FOLDER}/") for name in recorded):
            raise BadInput(
                f"{output} holds another command's output, and is left as it is. Name another with -o."
            )
        read = {real_path(StoragePath(url)) for url in filter(None, inputs)}
        for path in (self.path, *(self.path / name for name in own_names)):
            if real_path(path) in read:
                raise BadInput(
                    f"{path} is one of the inputs, and is left as it is. Name another folder with -o."
                )
        for file in (self.path / name for name in own_names):
            if not force and file.exists() and not is_as_written(self.path, file.name):
                raise BadInput(
                    f"{file} is not as this command wrote it, and is left as it is. Name another folder with -o, or "
                    "replace it with --force."
                )

    def write(self, files: Mapping[str, pd.DataFrame | str | bytes], review: Review | None) -> None:
        with replacing_files_in(self.path, force=self._force) as staging:
            for name, content in files.items():
                text = (
                    content
                    if isinstance(content, str | bytes)
                    else csv_text(with_lower_case_booleans(content))
                )
                (staging / name).write(text)
            if review:
                with progress_bar("Making the page") as progress:
                    write_review_page(staging, review, progress)


def with_lower_case_booleans(table: pd.DataFrame) -> pd.DataFrame:
    """Spell them `true` and `false`."""
    columns = table.select_dtypes(bool).items()
    return table.assign(**{name: column.map({True: "true", False: "false"}) for name, column in columns})


def list_with_origins(rows: Sequence[tuple[str, str, str]], origins: pd.DataFrame) -> pd.DataFrame:
    """List a page's images with where each was taken, so that corrections made from the list keep their groups."""
    table = pd.DataFrame(rows, columns=["image", "predicted", "reason"])
    known = origins.reindex([split_sample_name(image)[0] for image in table["image"]]).fillna("")
    return table.join(known.loc[:, (known != "").any()].reset_index(drop=True))
