"""Reads a TOML job file."""

import dataclasses
import json
import os
import tomllib
import typing
from pathlib import Path
from typing import Any

from groupcomm.core.job import JOB_FORMAT, Job
from groupcomm.core.names import suggest
from groupcomm.errors import ConfigError


def load_job(path: str | os.PathLike[str]) -> Job:
    import pydantic  # slow to import, and tasks never need it

    try:
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read the job file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error
    if (version := document.pop("format", JOB_FORMAT)) != JOB_FORMAT:
        raise ConfigError(
            f"{path} has format {version!r}, and this release reads format = {JOB_FORMAT}"
        )
    if not document:
        raise ConfigError(f"{path} is empty: a job file needs a table such as [groups.default]")
    try:
        # As JSON, strict validation builds dataclasses from tables and still converts no values.
        text = json.dumps(document, default=lambda date: [str(date)])  # a date fits no key
        return pydantic.TypeAdapter(Job).validate_json(text, strict=True, extra="forbid")
    except pydantic.ValidationError as error:
        raise ConfigError("\n".join(f"{path}: {_explain(e)}" for e in error.errors())) from None


def _kind_of(table: list[str]) -> Any:
    kind: Any = Job
    for key in table:
        is_spec = dataclasses.is_dataclass(kind)
        kind = typing.get_type_hints(kind)[key] if is_spec else typing.get_args(kind)[1]
    return kind


def _explain(error: Any) -> str:
    *table, key = [str(part) for part in error["loc"]] or [""]
    place = f"[{'.'.join(table)}]" if table else "the top level"
    match error["type"]:
        case "unexpected_keyword_argument":
            known = [field.name for field in dataclasses.fields(_kind_of(table))]
            hint = suggest(key, known) or f" (it takes {', '.join(known)})"
            return f"{place} has an unknown key {key!r}{hint}"
        case "missing":
            return f"{place} lacks the key {key!r}"
        case "value_error":
            return f"in [{'.'.join([*table, key]) or 'groups'}], {error['ctx']['error']}"
        case "dataclass_type" | "dict_type":
            return f"{key} in {place} should be a table, not {error['input']!r:.80}"
        case "tuple_type":
            return f"{key} in {place} should be a list, not {error['input']!r:.80}"
    return f"{key} in {place} {error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}"
