"""Tables as text: for the page, and as LaTeX."""

import re
from typing import Any

import pandas as pd

ESCAPES = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "−": "$-$",
    "×": r"$\times$",
    "τ": r"$\tau$",
}


def shown(value: Any) -> str:
    """Write one value of a table."""
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return ""
    return f"{value:,}" if pd.api.types.is_integer(value) else f"{value:z.1f}".replace("-", "−")


def shown_rows(frame: pd.DataFrame) -> list[list[str]]:
    """Write every value of a table."""
    return [[shown(value) for value in row] for row in frame.itertuples(index=False)]


def numeric_columns(frame: pd.DataFrame) -> list[bool]:
    """Say which columns hold numbers, and so align to the right."""
    return [
        all(re.match(r"[+−]?\d[\d,.]*( |$)|$", shown(value)) for value in column)
        for _, column in frame.items()
    ]


def to_latex(frame: pd.DataFrame) -> str:
    """Write a `tabular` that needs the booktabs package."""
    header, *rows = (
        " & ".join(text.translate(str.maketrans(ESCAPES)) for text in row) + r" \\"
        for row in [list(frame.columns), *shown_rows(frame)]
    )
    alignment = "".join("r" if numeric else "l" for numeric in numeric_columns(frame))
    lines = [
        f"\\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
