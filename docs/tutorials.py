"""`make tutorials`: run each tutorial in an empty folder, and write what its commands print into the page.

A code block whose first line is `# NAME` is a file that the reader saves. In a `console` block, a line that starts
with `$ ` is a command, and the lines after it are its standard output.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

PAGES = [Path(__file__).parent / name for name in ("tutorial-model.md", "tutorial-study.md")]
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.\w+)\n")


def follow(page: str, folder: Path, run: Callable[[str], str]) -> str:
    """Save a page's files and run its commands, in order. Return the page with the output that they gave."""

    def follow_block(block: re.Match[str]) -> str:
        language, text = block.groups()
        if name := FILE_NAME.match(text):
            (folder / name[1]).write_text(text)
        if language != "console":
            return block[0]
        lines = []
        for command in re.findall(r"^\$ (.*)", text, re.MULTILINE):
            output = run(command).replace(f"{folder}/", "").strip("\n")
            lines += [f"$ {command}", *(line.rstrip() for line in output.splitlines())]
        return "\n".join(["```console", *lines, "```"])

    return BLOCK.sub(follow_block, page)


def run_in_shell(command: str, folder: Path) -> str:
    """Run a command as a reader would, with the `longtail` and the `python` that are on the path."""
    print(f"$ {command}", file=sys.stderr, flush=True)
    return subprocess.run(
        command, shell=True, cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def rewrite(page: Path) -> None:
    """Bring a page's output up to date."""
    with tempfile.TemporaryDirectory(prefix="longtail-tutorial-") as temporary:
        folder = Path(temporary).resolve()
        page.write_text(follow(page.read_text(), folder, lambda command: run_in_shell(command, folder)))


if __name__ == "__main__":
    for tutorial in PAGES:
        rewrite(tutorial)
