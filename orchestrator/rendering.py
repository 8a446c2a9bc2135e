"""The package's templates: the report's page, the model card and the bundled studies."""

import json
import re
from functools import partial
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup, escape


def _with_code(text: str) -> Markup:
    """Escape a sentence for HTML, and set the commands in it as code."""
    return Markup(re.sub(r"`(longtail [^`]*)`", r"<code>\1</code>", str(escape(text))))


def _breakable(name: str) -> Markup:
    """Escape a label or a path for HTML, and let it wrap between its words."""
    return Markup("<wbr>").join(re.split(r"(?<=[_/])", name))


def as_markdown(text: str) -> str:
    """Escape a sentence for Markdown, and leave the commands in it as code."""
    return re.sub(r"(`longtail [a-z]+`)|[\\`*_\[\]<>|#&$~]", lambda found: found[1] or f"\\{found[0]}", text)


def render(template: str, **values: Any) -> str:
    """Fill in a template. In HTML, every value is escaped."""
    environment = Environment(
        loader=ChoiceLoader(
            [PackageLoader("orchestrator", "templates"), PackageLoader("search_spaces", "templates")]
        ),
        autoescape=select_autoescape(["html.j2"], default_for_string=False),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = partial(json.dumps, ensure_ascii=False)
    environment.filters["thousands"] = "{:,}".format
    environment.filters["markdown"] = as_markdown
    environment.filters["breakable"] = _breakable
    environment.filters["with_code"] = _with_code
    return environment.get_template(template).render(**values)
