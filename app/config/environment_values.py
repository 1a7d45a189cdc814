"""Keeps values from `${oc.env:...}` out of stored configs, because they are often secret tokens."""

import hashlib
import os
import re
from typing import Any

from app.config.schema import FREE_FORM

_REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w*)")


def digest(value: Any) -> str:
    """Return a short hash of `value`, by which it can be compared without being stored."""
    return "sha256:" + hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def with_references(resolved: dict[str, Any], unresolved: dict[str, Any]) -> dict[str, Any]:
    """Return the resolved config, with each value from the environment unresolved again.

    A digest of each such value is added under `env_digests`. Only the free-form sections are
    masked. The keys of the schema keep their values, since they are counts, choices and the run's
    name.
    """
    names = _REFERENCE.findall(repr(unresolved))
    if not names:
        return resolved
    secrets = [repr(value)[1:-1] for name in names if (value := os.environ.get(name))]
    digests = {}

    def masked(value: Any, written: Any, key: str) -> Any:
        if isinstance(written, dict):
            return {k: masked(value[k], part, f"{key}.{k}") for k, part in written.items()}
        # The value may also arrive through an interpolation of another key.
        is_passed_on = "${" in repr(written) and any(secret in repr(value) for secret in secrets)
        if _REFERENCE.search(repr(written)) or (
            is_passed_on and not isinstance(value, int | float)
        ):
            digests[key] = digest(value)
            return written
        return value

    kept = {key: masked(resolved[key], unresolved[key], key) for key in FREE_FORM}
    return resolved | kept | {"env_digests": digests}
