"""Where each key of a study was written, so that a mistake can be reported with its line."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from search_spaces.config.keys import within
from search_spaces.errors import BadInput, ConfigError


@dataclass(frozen=True)
class KeyLocations:
    """The line of each dotted key in a file, and the keys that `--set` gave instead."""

    origin: str
    lines: Mapping[str, int] = field(default_factory=dict)
    overridden: Sequence[str] = ()

    @contextmanager
    def reporting(self, *prefixes: str) -> Iterator[None]:
        """Turn a `ConfigError` into `BadInput` that points at its key, under the first prefix that has it."""
        try:
            yield
        except ConfigError as error:
            where = self._locate(
                error.key, prefixes if prefixes and not within(error.key, "variants") else ("",)
            )
            raise BadInput(f"{where}: {error}") from None

    def _locate(self, key: str, prefixes: Sequence[str]) -> str:
        if any(within(override, prefix + key) for override in self.overridden for prefix in prefixes):
            return "--set"
        # A key that is missing has no line, so fall back on the nearest section around it.
        parts = key.split(".")
        for length in range(len(parts), -1, -1):
            for prefix in prefixes:
                section = (prefix + ".".join(parts[:length])).rstrip(".")
                lines = [line for written, line in self.lines.items() if within(written, section)]
                if lines:
                    return f"{self.origin}, line {min(lines)}"
        return self.origin
