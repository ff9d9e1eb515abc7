"""Finds sentences, and the mathematical values in them, in plain text, Markdown or mixed LaTeX."""

import re
from typing import NamedTuple

from thoughtbeam.answers.equality import INEQUALITY, LIST_SEPARATOR, NAME, is_constant
from thoughtbeam.answers.normalization import (
    BRACED,
    FUNCTION_NAME,
    SUPERSCRIPTS,
    VULGAR_FRACTIONS,
    normalize_notation,
    split_top_level,
)
from thoughtbeam.answers.units import parse_measurement_unit

# A formula is a run of atoms, which are adjacent or separated by a connector. No part of it backtracks.
_DELIMITED_MATH = r"""
    \$\$.+?\$\$ | \\\(.+?\\\) | \\\[.+?\\\] | \\begin\{.+\\end\{\w+\} | \\left\b.+\\right(?:\\[a-z]+|\\?.)
    # A dollar sign that precedes an amount and then a word, or follows an amount, is a currency.
    | (?<!\\)\$(?![\d.,]+\ +[a-zA-Z]{2}|[.,]|\ ?(?:and|or|to|each)\b)(?:\\.|[^$\\\n])++\$(?!\d)
"""
_NUMBER = r"""
    (?:\\?[$\u20ac\u00a3\u00a5\u20b9])?
    (?: \d+\ \d+/\d+ | \d+(?::\d+)+
      | \d{1,3}(?:(?:[,\ \u2009\u202f\u00a0]|\{,\}|\\,|,\\!\ ?)\d{3}(?!\d))+(?:\.\d+)?
      | (?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)? )
    (?:\.\.\.)?
"""
_SIGN = r"[-+\u2212\u2013\u00b1]"
_OPERATOR = r"""(?:
    [<>!]= | (?<=[\w)])\*\*(?=[\d(]) | \\(?:times|cdot|div|pm|approx|[lgn]eq?|cup|in)\b
    | [-+*/^_=<>\u00b1\u00b7\u00d7\u00f7\u2044\u2208\u2212\u2248\u222a\u2260\u2264\u2265] )"""
_NON_WORD = rf"[^()\[\]a-zA-Z\\]|\\[a-zA-Z]*|{FUNCTION_NAME}|pi|inf(?:inity)?|[a-zA-Z](?![a-zA-Z]{{2}})"
_ATOM = rf"""(?:
    {_DELIMITED_MATH} | {_NUMBER}
    | [(\[](?:{_NON_WORD}|[(\[](?:{_NON_WORD})++[)\]])++[)\]]                 # brackets without words
    | \\\{{.*?\\\}} | \{{(?!"){BRACED}\}} | \|[^|\s]+\| | \\?% | \\[,;\ ]
    | (?<![a-zA-Z])\\?{FUNCTION_NAME}\ (?=[\d(]|[a-z]\b) | \\[a-zA-Z]+
    | (?<![a-zA-Z])(?:{FUNCTION_NAME}|pi|[a-zA-Z]{{1,2}}|(?<=\d)[a-zA-Z]{{3}})(?![a-zA-Z]|'[a-z])
    | \u221a\ ? | [\u0391-\u03c9\u221b\u221e\u2205\u00b0\u2080-\u2089{SUPERSCRIPTS}{VULGAR_FRACTIONS}]
    | (?<=[\w)])!(?=\S|\ {_OPERATOR})                                         # a factorial
)"""
_CONNECTOR = rf"""(?:
    \ ?{_OPERATOR}\ ?{_SIGN}? | (?<=\d)\ [xX]\ (?=\d) | (?<=frac)\ | (?<=\\pi)\ (?=[a-z]\b)
    | \ (?=\\[a-zA-Z]|[\u03c0\u221a{VULGAR_FRACTIONS}]|pi\b|sqrt) | (?<=\d)\ (?=[knxyz](?![\w'-]))
)"""
_SHORT_WORD = r"(?i:a[mnst]|b[ey]|do|go|[hmw]e|i[fnst]|my|[ns]o|o[fnr]|to|u[ps])\b"
_FORMULA = re.compile(
    rf"""(?<![a-zA-Z\d\\])(?:{_SIGN}|^{_SIGN}\ |\u00b1\ )?(?!{_SHORT_WORD}){_ATOM}
    (?:{_CONNECTOR}?(?!{_SHORT_WORD}){_ATOM})*+
    (?:\ (?:[mb]illion|trillion|thousand|hundred)\b)?""",
    re.DOTALL | re.VERBOSE,
)
_MATHEMATICAL = re.compile(
    rf"[\d\\$\u03c0\u221e\u2205{VULGAR_FRACTIONS}]|\bpi\b|[a-zA-Z)] ?[+*/^=<>] ?[a-zA-Z(]|^[a-z] ?- ?[a-z]$"
)
_MEANINGFUL_SUFFIX = re.compile(
    r" ?(?:[ap]\.?m\b\.?|(?:[AP]M|BCE?|dozen|(?:ten|hundred|thousand)ths|factorial|squared|cubed"
    r"|north|south|east|west)\b|(?<=\u00b0 )[NSEW]\b)"
)
_UNIT_WORD = re.compile(r" ?(?!in \w|a [a-z]+ [a-z])[^\s.,;:!?*()]+")
_MAX_UNIT_WORDS = 4

_SENTENCE_END = re.compile(r"\n|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\bsq\.)(?<!\\!) ++(?![=*/+] |\\)")
_DISPLAY_MATH = re.compile(r"\$\$.{1,300}?\$\$|\\\[.{1,300}?\\\]", re.DOTALL)
_EMPHASIS = re.compile(
    r"(?<![\w)])\*\*|\*\*(?![\d(])|(?<!\w)__|__(?!\w)|`|(?<![\w)] )(?<![\w)*])\*|\*(?=[.,]|$)"
)
_WIDE_PUNCTUATION = str.maketrans(
    {"\uff08": "(", "\uff09": ")", "\uff1a": ":", "\uff0c": ", ", "\u3001": ", ", "\u3002": ". ", "\r": ""}
)


class Span(NamedTuple):
    start: int
    end: int


def remove_emphasis(text: str) -> str:
    """Remove Markdown emphasis, but not the operators `*` and `**`, and use ASCII punctuation and signs."""
    text = _EMPHASIS.sub("", text).translate(_WIDE_PUNCTUATION)
    text = re.sub(r" ?和 ?(?=[A-J\d])", " and ", text)
    return re.sub(r"(?:^ ?|(?<=\bis )|(?<=: ))minus (?=\d)|\bnegative (?=\d)", "-", text)


def split_sentences(text: str) -> list[str]:
    """Split `text` into sentences and lines. A displayed formula stays whole."""
    text = _DISPLAY_MATH.sub(lambda formula: " ".join(formula[0].split()), text)
    sentences = (sentence.strip() for sentence in _SENTENCE_END.split(text))
    return [sentence for sentence in sentences if re.search(r"[\w\u221e\u2205]", sentence)]


def find_values(sentence: str) -> list[Span]:
    """Return the spans of the numbers, formulas and lists of them in `sentence`, each with its unit."""
    spans: list[Span] = []
    has_unit = False
    for formula in _FORMULA.finditer(sentence):
        if not _MATHEMATICAL.search(formula[0]) or (spans and formula.start() < spans[-1].end):
            continue
        end = _find_unit_end(sentence, formula.end())
        # A measurement may have several units, as "2 hours 30 minutes" has.
        continues_measurement = has_unit and end > formula.end() and formula.start() == spans[-1].end + 1
        spans.append(Span(spans.pop().start if continues_measurement else formula.start(), end))
        has_unit = end > formula.end()
    return _join_lists(sentence, spans)


def get_result(formula: str, keeps_equation: bool) -> str:
    """Return the right side of `formula` if it is the last step of a calculation, and otherwise all of it.

    With `keeps_equation`, an assignment or an equation in x, y or z is not read as a calculation.
    """
    formula = normalize_notation(formula)
    sides, _ = split_top_level(formula, "=")
    if re.search(INEQUALITY, formula) or split_top_level(formula, LIST_SEPARATOR)[1]:
        return formula
    is_equation = keeps_equation and (NAME.fullmatch(sides[0]) or re.search(r"(?<![\\a-z])[xyz]", sides[0]))
    is_result = is_constant(sides[-1]) or is_constant(sides[0])
    return sides[-1] if is_result and not is_equation else formula


def _join_lists(sentence: str, spans: list[Span]) -> list[Span]:
    """Merge spans that only commas, "and" or "or" separate, if the last of them ends its clause."""
    merged: list[Span] = []
    is_clause_end = False
    for span in reversed(spans):
        if is_clause_end and re.fullmatch(LIST_SEPARATOR, sentence[span.end : merged[-1].start].strip()):
            merged[-1] = Span(span.start, merged[-1].end)
        else:
            merged.append(span)
            is_clause_end = bool(re.match(r"[.!\"} ]*$|[,;]| respectively", sentence[span.end :]))
    return merged[::-1]


def _find_unit_end(sentence: str, value_end: int) -> int:
    """Return the end of the longest measurement unit, or other meaningful suffix, that follows a value."""
    unit_end = position = value_end
    for _ in range(_MAX_UNIT_WORDS):
        if not (word := _UNIT_WORD.match(sentence, position)):
            break
        position = word.end()
        if parse_measurement_unit(normalize_notation(sentence[value_end:position])):
            unit_end = position
    suffix = _MEANINGFUL_SUFFIX.match(sentence, unit_end)
    return suffix.end() if suffix else unit_end
