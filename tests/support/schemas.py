"""The judge of replies that are held to a schema."""

from __future__ import annotations

import datetime
import json
from typing import Any

import jsonschema

from tests.fixtures.schemas import Schema

# Without further packages, jsonschema checks these formats and only lacks the two below.
FORMATS = jsonschema.FormatChecker(("date", "email", "ipv4", "ipv6", "uuid"))


@FORMATS.checks("date-time", ValueError)
def is_date_time(value: object) -> bool:
    return not isinstance(value, str) or datetime.datetime.fromisoformat(value).tzinfo is not None


@FORMATS.checks("time", ValueError)
def is_time(value: object) -> bool:
    return not isinstance(value, str) or datetime.time.fromisoformat(value).tzinfo is not None


def validator(schema: Schema) -> jsonschema.Draft202012Validator:
    return jsonschema.Draft202012Validator(schema, format_checker=FORMATS)


def check(schema: Schema, text: str | bytes) -> Any:
    """The value of a reply that must be valid."""
    value = json.loads(text if isinstance(text, str) else text.decode())
    json.dumps(value, ensure_ascii=False).encode()  # no lone surrogate
    validator(schema).validate(value)
    return value
