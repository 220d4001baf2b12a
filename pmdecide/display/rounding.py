"""Numbers, written with the digits that their Monte Carlo error supports."""

import math
import unicodedata
from decimal import ROUND_HALF_UP, Context, Decimal

EXACT_DIGITS = 6
NEGLIGIBLE = 1e-11
"""An error below this share of its value is floating-point noise."""

INTERVAL_STEPS = 20
"""A few thousand draws place the end of an interval to about a fiftieth of its width."""

PLAIN_EXPONENTS = range(-4, 12)
_CONTEXT = Context(prec=40, rounding=ROUND_HALF_UP)


def estimate(value: float, mcse: float = 0.0, units: str = "") -> tuple[str, str]:
    """A value and its error, to the same last digit. A negligible error is empty.

    The error keeps one digit, or two if the first is 1 or 2. A currency symbol goes before the
    value, and any other unit after the error.
    """
    return _with_units(value, *_digits(float(value), abs(float(mcse))), units)


def rounded(value: float, error: float = 0.0, units: str = "") -> str:
    """The value alone, as `estimate` writes it."""
    return _with_units(value, _digits(float(value), abs(float(error)))[0], "", units)[0]


def interval(lower: float, upper: float, units: str = "") -> str:
    """Both ends to the same digit, or one number if they are equal."""
    if lower == upper or math.isnan(upper - lower):
        return rounded(lower, units=units)
    scale = upper - lower
    if math.isinf(scale):
        scale = min(abs(lower), abs(upper))
    error = scale / INTERVAL_STEPS
    if error < 3 and float(lower).is_integer() and float(upper).is_integer():
        error = 0.0
    first = rounded(lower, error, units if _is_currency(units) else "")
    return f"{first} to {rounded(upper, error, units)}"


def _is_currency(units: str) -> bool:
    return bool(units) and unicodedata.category(units[-1]) == "Sc"


def _with_units(value: float, shown: str, error: str, units: str) -> tuple[str, str]:
    if not units or math.isnan(value):
        return shown, error
    if _is_currency(units):
        sign = "-" if shown.startswith("-") else ""
        return sign + units + shown.removeprefix("-"), error
    return (shown, f"{error} {units}") if error else (f"{shown} {units}", "")


def exact(value: float) -> str:
    """Six digits, or more where rounding would lose whole units or turn 0.9999999 into 1."""
    if math.isnan(value):
        return "n/a"
    if math.isinf(value):
        return str(value)
    if value == 0:
        return "0"
    shown = _round(value, _last_place(value)).normalize(_CONTEXT)
    return _write(shown, shown.adjusted())


def _last_place(value: float) -> int:
    exponent = _decimal(value).adjusted()
    place = exponent - EXACT_DIGITS + 1
    if exponent in PLAIN_EXPONENTS:
        place = min(place, 0)
    if NEGLIGIBLE < 1 - value < 1:
        place = min(place, _decimal(1 - value).adjusted() - 1)
    return place


def whole(value: int) -> str:
    """Four digits stay together, since they may be a year or a label."""
    return f"{value:,}" if abs(value) >= 10_000 else str(value)


def _is_negligible(mcse: float, value: float) -> bool:
    """Whether the error would show only past the sixth digit, and past the fourth decimal."""
    if mcse <= NEGLIGIBLE * abs(value) or not value:
        return mcse <= NEGLIGIBLE * abs(value)
    place = _last_place(value)
    if _decimal(value).adjusted() in PLAIN_EXPONENTS:
        place = min(place, -4)
    return mcse < 10.0**place / 2


def _digits(value: float, mcse: float) -> tuple[str, str]:
    if not math.isfinite(value) or _is_negligible(mcse, value):
        return exact(value), ""
    if not math.isfinite(mcse):
        return exact(float(f"{value:.3g}")), exact(mcse)
    two_digits = _round(mcse, _decimal(mcse).adjusted() - 1)
    place = two_digits.adjusted() - (two_digits.as_tuple().digits[0] < 3)
    shown, error = _round(value, place), _round(mcse, place)
    exponent = max(shown.copy_abs(), error).adjusted()
    return _write(shown, exponent), _write(error, exponent)


def _decimal(value: float) -> Decimal:
    return Decimal(repr(float(value)))


def _round(value: float, place: int) -> Decimal:
    shown = _decimal(value).quantize(Decimal(f"1e{place}"), context=_CONTEXT)
    return shown or shown.copy_abs()


def _write(number: Decimal, exponent: int) -> str:
    if exponent in PLAIN_EXPONENTS:
        return f"{number:,f}"
    return f"{number.scaleb(-exponent, _CONTEXT):f}e{exponent}"
