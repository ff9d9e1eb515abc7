"""Separates a value from its unit. A suffix that is not known to be a unit stays part of the value."""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from thoughtbeam.answers.normalization import DEGREE, unwrap_text

# Each entry is a unit's symbols, which are case-sensitive, then "=", then its names, which may be plural.
_SI_UNITS = r"""
    m=meter,metre g=gram s=second L,l=liter,litre mol=mole N=newton J=joule W=watt V=volt A=ampere,amp
    C=coulomb F=farad H=henry T=tesla K=kelvin Hz=hertz Pa=pascal \Omega=ohm eV=electronvolt cal=calorie
    M=molar Wh= B=byte pc=parsec bar=bar Wb=weber Bq=becquerel Gy=gray Sv=sievert Da=dalton
"""
_SI_PREFIXES = r"p=pico n=nano \mu=micro m=milli c=centi d=deci k=kilo M=mega G=giga T=tera"
_OTHER_UNITS = rf"""
    s,sec,secs= min,mins=minute h,hr,hrs=hour day=day wk=week mo=month yr,yrs=year in=inch
    ft=foot,feet yd=yard mi=mile lb,lbs=pound oz=ounce gal=gallon qt=quart pt=pint tsp=teaspoon
    tbsp=tablespoon cup=cup ton=ton
    tonne=tonne acre=acre ha=hectare rad=radian {DEGREE},deg=degree {DEGREE}C=celsius {DEGREE}F=fahrenheit
    %=percent $,USD=dollar {chr(0xA2)}=cent {chr(0x20AC)},EUR=euro {chr(0xA3)},GBP= {chr(0xA5)}=yen
    {chr(0x20B9)},Rs,INR=rupee {chr(0xC5)}=angstrom unit=unit atm=atmosphere mmHg= torr,Torr=
    psi= rpm= dB=decibel amu= AU= ly= bit=bit kph= ppm= erg=erg hp=horsepower
    KB= Mb= Gb= Mbps= Gbps= cc= Myr= Gyr=
"""
_COMPOUND_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"(?i)(?:{DEGREE}|degrees? ) ?(?:(c)(?:elsius)?|(f)(?:ahrenheit)?)\b", rf"{DEGREE}\1\2"),
        (rf"(?<={DEGREE})[cf]\b", lambda match: match[0].upper()),
        (r"\\frac\{([^{}]+)\}\{(.+)\}", r"\1/\2"),
        (r"\\mu ?", r"\\mu"),
        (r"(?<=\b[kMm]) (?=\\Omega)", ""),
        (r"\bmph\b", "mi/h"),
        (r"\bkph\b", "km/h"),
        (r"\bper cent\b", "percent"),
        (r"\b(?:square|sq\.?) (\w+)", r"\1^{2}"),
        (r"\b(?:cubic|cu\.?) (\w+)", r"\1^{3}"),
        (r" squared\b", "^{2}"),
        (r" (?:per|an?) ", "/"),
        (r" (?:old|long|each|total|in total|in all)$|\.$", ""),
        (r"\\cdot|\\times|[*()]", " "),
    )
]
_FACTOR = re.compile(r" *(/)? *([^\s/^\d]+) *(?:\^\{(-?\d)\})? *")
_CURRENCY_PREFIX = re.compile(r"(-?)([$\u20ac\u00a3\u00a5\u20b9]) ?(.+)")
_VALUE_END = re.compile(r"(?:[\d})\]!]|\\pi(?![a-zA-Z]))(?=[^\d.])")
_MAX_UNIT_LENGTH = 60
_PLAIN_NUMBER = re.compile(r"[-+]?[\d.]+(?:[eE][-+]?\d+|(?:\\times|\\cdot|\*)10\^\{-?\d+\})?")

# Without \text{}, other symbols of one or two letters are read as variables, as in `\frac{1}{2} mg`.
_UNAMBIGUOUS_SYMBOL = re.compile(r"(?:[ckmn]m|kg|ft|in|yd|mi|lb|oz|hr|yr|Hz|eV|m[lL]|kJ|kW|sq|[KMGT][Bb])\b")
_SYMBOL_AFTER_NUMBER = re.compile(
    r" (?:[msghLJNWVKACF]|[mn][sgM]|[kMGm][WVJA]|[pn][FC]|kN|dm|Pa|dB|Wh|ha|cc|AU)\b| [kM]\\Omega| ?k?m/[sh]"
)

_IRREGULAR_PLURALS = re.compile("people|children|(?:wo)?men|sheep|fish|mice|geese|teeth|dice|deer|cattle")
_MEANINGFUL_WORD = re.compile(
    r"""(?:ten|hundred|thousand|\w*illion|dozen|lakh|crore|score|gross|pair|one|two|three|four|five|six
    |half|halve|third|quarter|\w+(?<!mon)(?<!pa)(?<!leng)th|factorial|square|cube|power|root|multiple|factor
    |more|fewer|less|most|least|plus|minus|extra|additional|other|or|and|not|no|than|to|of|is|was|has|doe
    |loss|losse|lose|gain|profit|win|increase|decrease|rise|fall|drop|deficit|surplu|negative|positive
    |\w+ward|up|down|left|right|north|south|east|west|above|below|before|after|early|late|ago|odd|even
    |alway|sometime|perhap|fail|exceed|remain|work|hold|mod|modulo|radiu|co|sin|ye)s?""",
    re.VERBOSE,
)


class Quantity(NamedTuple):
    value: str
    unit: str
    """The canonical spelling of the unit, or "" if there is none."""


def _build_unit_tables() -> tuple[dict[str, str], dict[str, str]]:
    """Return the maps from a symbol, and from a lowercase name, to the unit's canonical symbol."""
    by_symbol: dict[str, str] = {}
    by_name: dict[str, str] = {}
    for prefixes, entries in (([*_SI_PREFIXES.split(), "="], _SI_UNITS), (["="], _OTHER_UNITS)):
        for symbol_prefix, name_prefix in (prefix.split("=") for prefix in prefixes):
            for symbols, names in (entry.split("=") for entry in entries.split()):
                canonical = symbol_prefix + symbols.split(",")[0]
                by_symbol |= {symbol_prefix + symbol: canonical for symbol in symbols.split(",")}
                for name in filter(None, names.split(",")):
                    by_name |= {name_prefix + name + suffix: canonical for suffix in ("", "s", "es")}
    del by_symbol["pm"]  # It is more often a time of day than picometers.
    return by_symbol, by_name


_UNITS_BY_SYMBOL, _UNITS_BY_NAME = _build_unit_tables()


def parse_measurement_unit(text: str) -> str | None:
    """Return the canonical spelling of a unit such as "km per hour", or None if it is not a known unit."""
    for pattern, replacement in _COMPOUND_SPELLINGS:
        text = pattern.sub(replacement, text)
    exponents: Counter[str] = Counter()
    position, sign = 0, 1
    while position < len(text):
        factor = _FACTOR.match(text, position)
        symbol = factor and (_UNITS_BY_SYMBOL.get(factor[2]) or _UNITS_BY_NAME.get(factor[2].lower()))
        # After a degree sign, a letter is a compass direction. Before the first unit, "/" is a division.
        if (
            not factor
            or not symbol
            or (DEGREE in exponents and not factor[1])
            or (factor[1] and not position)
        ):
            return None
        sign = -1 if factor[1] else sign
        exponents[symbol] += sign * int(factor[3] or 1)
        position = factor.end()
    factors = (symbol + f"^{exponent}" * (exponent != 1) for symbol, exponent in sorted(exponents.items()))
    return " ".join(factors) or None


def _parse_counted_noun(text: str) -> str | None:
    """Return a phrase such as "red apples" if it only names what a value counts."""
    if not (
        phrase := re.fullmatch(r"((?:[a-z]{3,} ){0,2}[a-z]{3,})(?:(?: per | of |/)[a-z]{3,})?", text.lower())
    ):
        return None
    words = phrase[1].split()
    is_plural = re.fullmatch(r"\w*[aeiouy]\w*(?<![su])s", words[-1]) or _IRREGULAR_PLURALS.fullmatch(
        words[-1]
    )
    if not is_plural or any(map(_MEANINGFUL_WORD.fullmatch, words)):
        return None
    return phrase[0].removesuffix("s")


def _is_unit_position(value: str, suffix: str) -> bool:
    """Return whether `suffix` can be a unit at all, as opposed to variables or a function's argument."""
    if re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value) and suffix.startswith(DEGREE):
        return False
    is_constant = not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", value)
    if suffix.startswith("%"):  # In `x+5%`, the sign belongs to the last term only.
        return not re.search(r"[\w}][-+]", value)
    if re.match(r" ?[(\[]?[a-zA-Z]{1,2}(?![a-zA-Z])", suffix):
        return bool(
            (is_constant and _UNAMBIGUOUS_SYMBOL.match(suffix.lstrip(" ([")))
            or (_PLAIN_NUMBER.fullmatch(value) and _SYMBOL_AFTER_NUMBER.match(suffix))
        )
    if suffix.startswith("\\frac"):
        return "\\text" in suffix
    if suffix.startswith(("\\mu", "\\Omega")):
        return bool(_PLAIN_NUMBER.fullmatch(value))
    return not suffix.startswith(("\\cdot", "\\times", "*", ")"))


@lru_cache(maxsize=1024)
def split_unit(answer: str) -> Quantity:
    """Split a normalized answer into its value and its currency, measurement unit or counted noun."""
    if currency := _CURRENCY_PREFIX.fullmatch(answer):
        value, unit = split_unit(currency[1] + currency[3])
        return Quantity(value, currency[2] if unit in ("", currency[2]) else f"{currency[2]} {unit}")
    if ordinal := re.fullmatch(r"(\d+)(?:st|nd|rd|th)", answer):
        return Quantity(ordinal[1], "th")
    for value_end in _VALUE_END.finditer(answer, max(0, len(answer) - _MAX_UNIT_LENGTH)):
        value, suffix = answer[: value_end.end()], answer[value_end.end() :]
        if value.count("{") != value.count("}") or not _is_unit_position(value, suffix):
            continue
        text = re.sub(r"^\((?:in )?(.+)\)$|^\[(.{2,})\]$", r"\1\2", unwrap_text(suffix))
        if known_unit := parse_measurement_unit(text) or _parse_counted_noun(text):
            return Quantity(value, known_unit)
    return Quantity(answer, "")
