"""The base of every record that is stored or sent: snake_case in Python, camelCase outside."""

import json
from collections.abc import Iterator
from typing import Any

import xxhash
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Record(BaseModel):
    """Ignores unknown fields, so that an older operator or trainer can read a newer one's records."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
    )

    def plain(self) -> dict[str, Any]:
        """The record as JSON values, without the fields that are unset."""
        return self.model_dump(mode="json", exclude_none=True)


def digest(value: object) -> str:
    """A short hash of JSON values that does not depend on the order of keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of nested dicts with its dotted path."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
