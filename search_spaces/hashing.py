"""Hashes that stay the same across machines and versions, since splits and ids depend on them."""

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
