"""The code blocks and the command lines that the docs show."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def command_lines(page):
    """List the lines of a page's shell blocks, joined where they continue, and without their comments."""
    text = "\n".join(blocks(page, "(?:sh|bash)")).replace("\\\n", "")
    return [re.sub(r"\s+#.*", "", line) for line in text.splitlines() if line.strip()]


def documented(page, start):
    """Return the first command line of a page that starts so."""
    return next(line for line in command_lines(page) if line.startswith(start))
