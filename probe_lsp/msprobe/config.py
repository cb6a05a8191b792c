"""Reading msprobe's config.json. Each key is taken as it is understood, so those that are left over can be named."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from probe_lsp.errors import OptionError

LARGEST_FILE = 1 << 20
_NUMBERS = re.compile(r"(\d{1,18})(?:\s*-\s*(\d{1,18}))?", re.ASCII)


class Section:
    """A JSON object. Its keys, and the words that are chosen from a list, may be in any letter case."""

    def __init__(self, values: dict[str, Any], source: str, prefix: str = "") -> None:
        self._source, self._prefix = source, prefix
        self._values: dict[str, Any] = {}
        for key, value in values.items():
            if (name := key.strip().lower()) in self._values:
                self.refuse(name, "is given twice")
            self._values[name] = value

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) not in (None, "")

    def name(self, key: str) -> str:
        return f"{self._source}: {self._prefix}{key}"

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise OptionError(f"{self.name(key)} {reason}")

    def override(self, **given: Any) -> None:
        self._values |= {key: value for key, value in given.items() if value is not None}

    def take(self, key: str) -> Any:
        return self._values.pop(key, None)

    def left_over(self) -> Iterator[str]:
        """An empty value asks for nothing."""
        return (key for key, value in self._values.items() if value)

    def section(self, key: str) -> Section:
        value = self.take(key)
        if not isinstance(value, dict | None):
            self._refuse_value(key, "an object", value)
        return Section(value or {}, self._source, f"{key}.")

    def plain[T: (bool, int)](self, key: str, default: T) -> T:
        value = self.take(key)
        if value is not None and type(value) is not type(default):
            self._refuse_value(key, "true or false" if isinstance(default, bool) else "a whole number", value)
        return default if value is None else value

    def path(self, key: str) -> str:
        value = self.take(key) or ""
        if not isinstance(value, str | os.PathLike):
            self._refuse_value(key, "a path", value)
        path = os.fsdecode(value).strip(" ")
        if re.search(r"[\x00-\x1f]", path):
            self.refuse(key, f"has a control character in {path!r}: in JSON, write a backslash twice, or use /")
        return path

    def choice(self, key: str, choices: Sequence[str]) -> str:
        """The first is the default."""
        return self._one_of(key, choices, self.take(key) or choices[0])

    def choices(self, key: str, choices: Sequence[str]) -> list[str]:
        return [self._one_of(key, choices, each) for each in self.names(key)]

    def names(self, key: str) -> list[str]:
        items = self._items(key)
        if not all(isinstance(each, str) for each in items):
            self._refuse_value(key, "a list of names", items)
        return [name for each in items if (name := each.strip())]

    def numbers(self, key: str) -> str:
        """As probe's options write them, such as 0,4-6."""
        ranges = []
        for item in self._items(key):
            match = _NUMBERS.fullmatch(str(item).strip()) if isinstance(item, int | str) else None
            if not match or int(match[1]) > int(match[2] or match[1]):
                self._refuse_value(key, 'a list of numbers from 0 and rising ranges, like [0, "4-6"]', item)
            ranges.append("-".join(filter(None, match.groups())))
        return ",".join(ranges)

    def _items(self, key: str) -> list[Any]:
        value = self.take(key)
        return list(value) if isinstance(value, list | tuple | range) else [] if value in (None, "") else [value]

    def _one_of(self, key: str, choices: Sequence[str], value: Any) -> str:
        chosen = {each.lower(): each for each in choices}.get(str(value).strip().lower())
        return chosen or self._refuse_value(key, f"one of {', '.join(choices)}", value)

    def _refuse_value(self, key: str, expected: str, value: Any) -> NoReturn:
        self.refuse(key, f"must be {expected}, not {json.dumps(value, default=repr, ensure_ascii=False)[:80]}")


def read_config(path: str | os.PathLike[str] | None) -> Section:
    if path is None:
        return Section({}, "PrecisionDebugger")
    file = Path(path).expanduser()

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if values.setdefault(key, value) != value:
                raise OptionError(f"{file}: {key} is given twice")
        return values

    try:
        with file.open("rb") as stream:
            content = stream.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise OptionError(f"{file} is larger than the {LARGEST_FILE >> 20} MiB that a config.json can be")
        values = json.loads(content, object_pairs_hook=without_repeats)
    except OSError as error:
        raise OptionError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise OptionError(f"{file} is not UTF-8: save it in that encoding") from None
    except json.JSONDecodeError as error:
        found = error.doc[error.pos :].partition("\n")[0].strip()[:40]
        where = f"at {found!r}" if found else "at its end"
        raise OptionError(f"{file}:{error.lineno}:{error.colno} is not JSON: {error.msg}, {where}") from None
    except RecursionError:
        raise OptionError(f"{file} is nested too deeply") from None
    if not isinstance(values, dict):
        raise OptionError(f'{file} must hold an object, like {{"task": "statistics"}}')
    return Section(values, str(file))
