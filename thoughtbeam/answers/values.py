"""Computes the canonical form of a single value: a number, a word or a formula."""

import re
from collections.abc import Callable
from fractions import Fraction

Canonicalizer = Callable[[str], str | None]
"""Returns a formula's canonical form, or None if it has none."""

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,3}})|(?:\\times|\\cdot|\*)10\^\{{([-+]?\d{{1,3}})\}}"
    rf"| ({'|'.join(_SCALES)})s?)?"
)
_FRACTION = re.compile(r"(?:(\d+) (?=\d)|(\d+)(?=\\frac\{\d))?(?:(\d+)/(\d+)|\\frac\{(-?\d+)\}\{(\d+)\})")
_REPEATING_DECIMAL = re.compile(
    r"(\d*)\.(\d*?)(?:\\(?:overline|bar|dot)\{?(\d+)\}?|\((\d+)\)|\\dot\{(\d)\}(\d*)\\dot\{(\d)\}"
    r"|(\d{1,6}?)\8{2,}(?:\\ldots|\.\.\.))"
)
_WORDS = re.compile(r"[^\W\d_]+(?:[ '][^\W\d_]+|(?<=[^\W\d_]{3})-[^\W\d_]{3,})*")
_SHORT_WORD = re.compile("(?i)no|an|is|it|of|on|to|up|yes|odd|all|not")


def compute_value_key(value: str, canonicalize: Canonicalizer) -> str:
    """Return a string that equal values share. A value that cannot be evaluated is keyed by its spelling."""
    if (number := parse_number(value)) is not None:
        return str(number)
    if re.fullmatch(r"[a-zA-Z]", value):
        return value.lower() if value <= "J" else value  # A to J are choices, in either case.
    if _WORDS.fullmatch(value):
        return "'" + " ".join(map(_fold_case, value.split()))
    return canonicalize(value) or f"'{value}"


def parse_number(text: str) -> Fraction | None:
    """Return the exact value of a decimal, a fraction or a number in scientific notation, or None."""
    sign = -1 if text.startswith("-") else 1
    text = text[1:] if text.startswith(("-", "+")) else text
    if match := _SCIENTIFIC.fullmatch(text):
        power = Fraction(10) ** int(match[2] or match[3] or 0)
        return sign * Fraction(match[1]) * power * _SCALES.get(match[4], 1)
    if (match := _FRACTION.fullmatch(text)) and (denominator := int(match[4] or match[6])):
        return sign * (int(match[1] or match[2] or 0) + Fraction(int(match[3] or match[5]), denominator))
    if match := _REPEATING_DECIMAL.fullmatch(text):
        period = "".join(filter(None, match.groups()[2:]))
        repeating_part = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(match[2]))
        return sign * (Fraction(f"0{match[1]}.{match[2]}0") + repeating_part)
    return sign * Fraction(_NUMBER_WORDS.index(text.lower())) if text.lower() in _NUMBER_WORDS else None


def _fold_case(word: str) -> str:
    """Lowercase an ordinary word. In a symbol such as Mg, CO, HCN or MeV, case carries meaning."""
    is_ordinary = (
        (word.istitle() and len(word) != 2)
        or (word.isupper() and len(word) > 3)
        or _SHORT_WORD.fullmatch(word)
    )
    return word.casefold() if is_ordinary else word
