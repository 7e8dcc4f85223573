"""Numbers as people type them into a form, rewritten as the command line takes them."""

import re
from decimal import Decimal

from sweepfit.common.errors import InputError
from sweepfit.common.values import shown

_TYPED = re.compile(
    r"(?:US)?(\$?) ?(\d[\d,.' ]*?|[.,]\d+) ?(thousand|million|billion|trillion|bn|[kmbt]\b)? ?([^\d,.' ].*)?", re.I
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,' ]\d{3})+(\.\d+)?")
_SUFFIXES = {"thousand": "K", "million": "M", "billion": "B", "bn": "B", "trillion": "T"}
# By the end of a flag's name, the first that matches: the units that it takes, each as a multiple of its own.
# Whoever says that a card has 24 GB means GiB.
_UNITS: dict[str, dict[str, float]] = {
    "_ms": {"ms|msec|milliseconds?": 1, "s|secs?|seconds?": 1000},
    "think_s": {"s|secs?|seconds?": 1, "ms": 0.001, "mins?|minutes?": 60},
    "_gib": {"gi?b?": 1, "ti?b": 1024},
    "_gb_s": {"(?-i:Gb/s)|gbps|gbit/s": 1 / 8, "gb/s": 1, "tb/s": 1000},
    "_hour": {r"(\$|usd)? ?((/|an?|per) ?(gpu[- ]?)?h(ou)?r?)?": 1},
    "rate": {"rps|qps|(req(uest)?s?)? ?(/|a|per) ?s(ec(ond)?)?": 1},
    "concurrency": {"users?": 1},
    "_per_gpu_s": {"tok(en)?s?/s": 1},
    "_per_day": {"tok(en)?s?( ?(/|a|per) ?day)?": 1},
    "_per_month": {"tok(en)?s?( ?(/|a|per) ?month)?": 1},
    "(_tokens|context|window)": {"tok(en)?s?": 1},
    "(growth|peak_to_mean|tp|pp|dp|ep|_gpus)": {"[x\N{MULTIPLICATION SIGN}]|times|gpus?": 1},
    "(cache_hit|utilization|acceptance)": {"%|percent": 0.01},
    "tflops": {"tflops?(/s)?": 1},
    "_bits": {"bits?|bpw": 1},
}
_OFTEN_THOUSANDS = ("_ms", "_tokens", "_per_gpu_s", "_per_day", "_per_month")


def plain_number(flag: str, text: str) -> str:
    """What is no number is left for the command to refuse."""
    text = " ".join(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())
    if not (typed := _TYPED.fullmatch(text)) or re.fullmatch(r"[\d.]+e[-+]?\d+", text, re.I) or "=" in text:
        return text
    dollar, digits, size, unit = typed.groups("")
    if _THOUSANDS.fullmatch(digits):
        digits = re.sub("[,' ]", "", digits)
    elif re.fullmatch(r"\d*,\d\d?|0?,\d+", digits):  # the only point on many phones' keypads
        digits = digits.replace(",", ".")
    elif not re.fullmatch(r"\d+\.?\d*|\.\d+", digits):
        raise InputError(f"{flag} takes one number, such as 1,500 or 2.5, not {shown(text)}.", flag)
    elif re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", digits) and flag.endswith(_OFTEN_THOUSANDS) and not (size or unit):
        raise InputError(
            f"{flag} cannot be {digits}, which may mean thousands. Write {digits.replace('.', '')}, or fewer decimals.",
            flag,
        )
    units = next((units for end, units in _UNITS.items() if re.search(f"{end}$", flag)), {})
    factor = next((factor for name, factor in units.items() if re.fullmatch(name, unit, re.I)), None) if unit else 1
    if factor is None or (dollar and not flag.startswith("usd")):
        raise InputError(
            f"{flag} cannot be in {shown(unit or dollar)}. Type the number alone, in the field's unit.", flag
        )
    if factor != 1:
        digits = f"{(Decimal(digits) * Decimal(str(factor))).normalize():f}"
    return digits + _SUFFIXES.get(size.lower(), size)
