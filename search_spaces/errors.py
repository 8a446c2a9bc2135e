"""The errors that a user can put right."""


class BadInput(Exception):
    """Something that the user gave is wrong. The message names it, and says how to fix it."""


class TrialsFailed(Exception):
    """A command that must end with a model has none, because its trials failed."""


class OutOfTime(Exception):
    """Work on the images did not end within `--max-hours`, or no machine came for it within `--max-wait`."""


class InsufficientData(Exception):
    """The collection cannot fill a cell, which is then called short. The message says what is lacking."""


class ConfigError(Exception):
    """A key is unknown or has a bad value. The caller knows where it was written, and raises `BadInput`."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}")
        self.key = key
        self.problem = problem
