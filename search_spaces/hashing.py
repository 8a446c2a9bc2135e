"""Hashes that stay the same across machines and versions, since splits and ids depend on them."""

import ast
import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np


def fingerprint(value: Any) -> str:
    """Return 16 hex digits for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def digest(data: bytes) -> str:
    """Return the 32 hex digits that stand for a file's bytes."""
    return hashlib.sha256(data).hexdigest()[:32]


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """Hash each text to 64 bits."""
    new_hasher = hashlib.blake2b(digest_size=8).copy  # twice as fast as making one, which counts for millions
    hashes = bytearray()
    for text in texts:
        hasher = new_hasher()
        hasher.update(text.encode())
        hashes += hasher.digest()
    return np.frombuffer(hashes, dtype="<u8")


def reseed(hashes: np.ndarray, salt: str | np.ndarray) -> np.ndarray:
    """Mix in a salt, or for each hash a hashed salt (SplitMix64's finaliser). That gives another order cheaply."""
    mixed = hashes ^ (hash_texts([salt]) if isinstance(salt, str) else salt)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def code_reached_by(source: str, function: str) -> list[str]:
    """List a function's name and the statements of its file that it may depend on, without comments or layout."""
    statements = ast.parse(source).body
    names, reached = {function}, set()
    while found := [each for each in statements if each not in reached and _may_define(each, names)]:
        reached.update(found)
        names |= {node.id for each in found for node in ast.walk(each) if isinstance(node, ast.Name)}
    return [function, *(ast.unparse(each) for each in statements if each in reached)]


def _may_define(statement: ast.stmt, names: set[str]) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name in names
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return any(
            (alias.asname or alias.name).partition(".")[0] in {*names, "*"} for alias in statement.names
        )
    return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(statement))
