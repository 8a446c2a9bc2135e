"""Running the text of a user's file, and saying at which of its lines something went wrong."""

import linecache
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.wording import did_you_mean
from storage.fs.paths import StoragePath, decode_text, resolve_path

MODULE_PREFIX = "longtail_own_"


def read_source(key: str, file: str, folder: str) -> str:
    """Read a file that a setting names. Its path starts from `folder`."""
    path = StoragePath(resolve_path(file, folder))
    if not path.is_file():
        raise BadInput(f"{key}: there is no file {path}.")
    return decode_text(path.read(), path).replace("\r\n", "\n")


def find_in_source(source: str, file: str, name: str) -> Any:
    """Run a file's text as a module, and return one of the things that it defines."""
    module_name = MODULE_PREFIX + fingerprint([source, name])
    module = types.ModuleType(module_name)
    # So that pickle finds its classes, and a traceback its lines, on a machine that does not have the file.
    sys.modules[module_name] = module
    shown_as = PurePath(file).name
    linecache.cache[shown_as] = (len(source), None, source.splitlines(keepends=True), shown_as)
    exec(compile(source, shown_as, "exec"), vars(module))
    if not hasattr(module, name):
        raise BadInput(f"{file} defines no {name}.{did_you_mean(name, list(vars(module)))}")
    return getattr(module, name)


@contextmanager
def explaining_mistakes(key: str, doing: str) -> Iterator[None]:
    """Turn an error into a message with the last line of the user's that ran, or else with what was being done."""
    try:
        yield
    except BadInput as error:
        raise BadInput(str(error) if str(error).startswith(key) else f"{key}: {error}") from None
    except SyntaxError as error:
        raise BadInput(f"{key}: {error.filename}, line {error.lineno}: SyntaxError: {error.msg}") from None
    except Exception as error:
        places = [
            f"{frame.f_code.co_filename}, line {line}, in {frame.f_code.co_name}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").startswith(MODULE_PREFIX)
        ]
        raise BadInput(f"{key}: {places[-1] if places else doing}: {type(error).__name__}: {error}") from None
