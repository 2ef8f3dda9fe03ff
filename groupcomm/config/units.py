"""Parses and formats sizes and durations, as people write them."""

import math
import re

from groupcomm.errors import ArgumentError

_NUMBER = r"([0-9]{1,15}(?:\.[0-9]+)?)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)
_PART = re.compile(
    rf"{_NUMBER}\s*(d(?:ays?)?|h(?:ours?)?|m(?:in(?:utes?)?)?|s(?:ec(?:onds?)?)?)\s*"
)
_CLOCK = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])")
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def read_bytes(what: str, size: object) -> int:
    """Parse a size. G and GiB are powers of 1024, and GB is a power of 1000."""
    found = _SIZE.fullmatch(str(size).strip())
    if not found:
        raise ArgumentError(f"{what} must be a size such as '512MiB' or '8G', not {size!r:.200}")
    number, prefix, binary, unit = found.groups()
    base = 1000 if unit and not binary else 1024
    return math.ceil(float(number) * math.pow(base, " kmgt".index((prefix or " ").lower())))


def read_seconds(what: str, duration: object) -> float:
    """Parse a duration: a number of seconds, "1h30m", or Slurm's "[DAYS-]HH:MM:SS"."""
    text = str(duration).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        parts = zip(clock.groups("0"), _SECONDS_IN.values(), strict=True)
        return sum(float(count) * seconds for count, seconds in parts)
    if text and not _PART.sub("", text):
        return sum(float(count) * _SECONDS_IN[unit[0]] for count, unit in _PART.findall(text))
    raise ArgumentError(
        f"{what} must be seconds, or a time such as '1h30m' or '01:30:00', not {duration!r:.200}"
    )


def show_bytes(size: float) -> str:
    """Format a size in binary units, such as "1.5 GiB"."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def show_seconds(duration: float) -> str:
    """Format a duration, rounded up to a second, such as "1h30m"."""
    rest, parts = math.ceil(duration), []
    for unit, seconds in _SECONDS_IN.items():
        count, rest = divmod(rest, seconds)
        parts += [f"{count}{unit}"] * bool(count)
    return "".join(parts) or "0s"


def show_rate(bytes_per_second: float) -> str:
    """Format a link's rate as links are sold, such as "40 Mbit/s"."""
    bits = float(f"{8 * bytes_per_second:.3g}")
    power = min(int(math.log10(max(bits, 1))) // 3, 4)
    return f"{bits / 1000**power:.3g} {('', 'k', 'M', 'G', 'T')[power]}bit/s"


def show_latency(seconds: float) -> str:
    """Format a short duration, such as "1.5 ms"."""
    rounded = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if rounded >= 1 else (1e3, "ms") if rounded >= 1e-3 else (1e6, "us")
    return f"{rounded * scale:g} {unit}"
