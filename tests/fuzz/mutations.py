"""Changes to decoded values that mostly keep their types, so that they get past the decoder to those who use them."""

import copy
import math
import struct

from probe_lsp.trace import pure_functions

INTEGERS = [0, 1, -1, 2, -2, 7, 1000, 20_000, 2**29, 2**31, 2**48, -(2**48), 2**63 - 1, -(2**63), 2**64 - 1]
FLOATS = [math.nan, math.inf, -math.inf, 0.0, -0.0, -1.0, 0.5, 1.0, 5e-324, 1e-40, 3e38, -3e38, 1.7e308, -1.7e308, 1e18]
TEXTS = ["", ".", "..", "a.b.c", "a." * 2000, " " * 4000, "\0", "\x1b[2J\x9b\n\r", "é😀\u202e", "/", "../x.py", "[/b]"]
TEXTS += ["<data>", "<parameter>", "<whole>", "float16", "complex64", "int64", "bool", "log", "backward", "update"]
FUNCTIONS = sorted(name for name in pure_functions.NAMES if not name.endswith("_"))
OTHERS = [None, True, 3, 0.5, "x", [], {}, [[]]]


def places_in(value):
    """Each container, with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else list(value) if isinstance(value, dict) else ():
        yield value, key
        yield from places_in(value[key])


def mutate(values, random):
    """In place, at a few places. A kind of record, and a depth in it, are as likely as any other however rare."""
    for _ in range(random.choice([1, 4, 12, 40])):
        if not values:
            break
        if random.random() < 0.1:
            _reorder(values, random)
            continue
        kind = random.choice(sorted(set(map(_kind, values))))
        alike = [each for each in values if _kind(each) == kind]
        # The same change to all of a kind gets past code that looks only at the last, or at a trend.
        seed = random.random()
        for record in alike if random.random() < 0.4 else [random.choice(alike)]:
            _change_below(record, type(random)(seed), record)
    return values


def _kind(value):
    return value[0] if isinstance(value, list) and value and isinstance(value[0], str) else ""


def _change_below(container, random, record):
    if not (container and isinstance(container, list | dict)):
        return
    is_tagged = container is record and bool(_kind(record))
    keys = list(container) if isinstance(container, dict) else range(is_tagged, len(container))
    if not keys:
        return
    key = random.choices(keys, [4 if isinstance(container[each], list | dict) else 1 for each in keys])[0]
    if container[key] and isinstance(container[key], list | dict) and random.random() < 0.85:
        _change_below(container[key], random, record)
    else:
        container[key] = changed(container[key], random, record)


def changed(value, random, around):
    if random.random() < 0.15:
        others = [each[key] for each, key in places_in(around) if value is None or type(each[key]) is type(value)]
        return copy.deepcopy(random.choice(others or OTHERS))
    match value:
        case _ if random.random() < 0.05:
            return copy.deepcopy(random.choice([None, None, *OTHERS]))
        case bool():
            return not value
        case int():
            return random.choice([*INTEGERS, *range(30)])
        case float():
            return random.choice(FLOATS)
        case str() if value.startswith("torch."):
            return random.choice(["torch.%s", "torch.Tensor.%s", "torch.nn.functional.%s"]) % random.choice(FUNCTIONS)
        case str():
            return random.choice([*TEXTS, value + random.choice(TEXTS)])
        case bytes():
            return _packed(value, random)
        case list():
            _reorder(value, random)
        case dict() if value:
            key = random.choice(list(value))
            item = value.pop(key)
            if random.random() < 0.7:
                value[random.choice(TEXTS + [key + key[-9:]] * 9 if isinstance(key, str) else INTEGERS)] = item
    return value


def _reorder(items, random):
    start = random.randrange(len(items) + 1)
    part = slice(start, start + random.choice([1, 1, 3, len(items)]))
    match random.randrange(5):
        case 0 | 1:
            del items[part]
        case 2:
            items += copy.deepcopy(items[part]) * random.choice([1, 1, 8])
        case 3:
            items[part] = items[part][::-1]
        case 4:
            items.clear() if len(items) < 20 else random.shuffle(items)


def _packed(data, random):
    if len(data) < 4 or random.random() < 0.3:
        return random.choice(
            [b"", data[:-1], data[: len(data) // 2], data * 2, data + b"\0" * 32, random.randbytes(len(data))]
        )
    numbers = list(struct.unpack_from(f"<{len(data) // 4}f", data))
    number = random.choice([each for each in FLOATS if not 1e39 < abs(each) < math.inf])
    # One number, all of them, or a column of a table of statistics or of updates.
    stride = random.choice([len(numbers), 1, 8, 8, 11])
    for index in range(random.randrange(stride), len(numbers), stride):
        numbers[index] = number
    return struct.pack(f"<{len(numbers)}f", *numbers)
