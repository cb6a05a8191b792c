"""Names of modules and weights, without what wrappers have put in front of them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache

DEEPEST_WRAPPING = 4
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?:\.|$)")


@lru_cache(maxsize=1 << 16)
def bare(name: str) -> str:
    return _WRAPPERS.sub("", name).removesuffix(".")


def prefixes(one: Collection[str], other: Collection[str]) -> tuple[str, str]:
    """What to take off each side's names, such as `module.`, so that most of them are alike."""
    if set(one) == set(other):
        return "", ""
    choices = [("", ""), *((each, "") for each in _common_starts(one)), *(("", each) for each in _common_starts(other))]
    return max(choices, key=lambda pair: len(_stripped(one, pair[0]) & _stripped(other, pair[1])))


def strip(name: str, prefix: str) -> str:
    return f"{name}.".removeprefix(prefix)[:-1]


def by_name[T](reference: Mapping[str, T], target: Mapping[str, T]) -> dict[str, tuple[T | None, T | None]]:
    """Under the target's names and in its order, and then what only the reference has."""
    theirs, ours = prefixes(reference, target)
    left = {strip(name, theirs): name for name in reference}
    pairs: dict[str, tuple[T | None, T | None]] = {}
    for name, item in target.items():
        known = left.pop(strip(name, ours), None)
        pairs[name] = (None if known is None else reference[known], item)
    return pairs | {name: (reference[name], None) for name in left.values() if name not in pairs}


def in_both[T](reference: Mapping[str, T], target: Mapping[str, T]) -> dict[str, tuple[T, T]]:
    if reference.keys() == target.keys():
        return {name: (reference[name], item) for name, item in target.items()}
    pairs = by_name(reference, target).items()
    return {name: (theirs, ours) for name, (theirs, ours) in pairs if theirs is not None and ours is not None}


def _stripped(names: Collection[str], prefix: str) -> set[str]:
    return {strip(name, prefix) for name in names}


def _common_starts(names: Collection[str]) -> list[str]:
    parts = (name.split(".") for name in names if name)
    starts = Counter(
        ".".join(each[:end]) + "." for each in parts for end in range(1, DEEPEST_WRAPPING + 1)[: len(each)]
    )
    return [start for start, count in starts.items() if 2 * count >= len(names)]
