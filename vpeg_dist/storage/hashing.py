"""Hashes that name stage outputs and verify files. Their results are a stored format."""

import hashlib
import json
from pathlib import Path
from typing import Any


def compute_digest(*values: Any) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
