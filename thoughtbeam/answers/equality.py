"""Computes a key for each answer, from which equality and vote groups are decided.

A key is the answer's canonical value, followed by tab-separated qualifiers: the name that the value is
assigned to, its unit, and the conjunction of its list. Two answers are the same if their values are equal
and no qualifier conflicts. An empty qualifier conflicts with nothing, so equality is not transitive;
`policies.voting.resolve_groups` turns keys into groups.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from thoughtbeam.answers.normalization import (
    GREEK_LETTER,
    MAX_ANSWER_LENGTH,
    normalize_notation,
    split_top_level,
    unwrap_text,
)
from thoughtbeam.answers.sympy_pool import canonicalize_formula
from thoughtbeam.answers.units import split_unit
from thoughtbeam.answers.values import Canonicalizer, compute_value_key, parse_number
from thoughtbeam.workers import WorkerError

LIST_SEPARATOR = r"[,;] ?(?:(?:and|or)\b)?|(?<![\\a-zA-Z])(?:and|or)(?![a-zA-Z])"
EQUALS = r"=|\\approx(?![a-zA-Z])|\\in(?![a-zA-Z])"
INEQUALITY = r"[<>]|\\[lgn]eq(?![a-zA-Z])"
NAME = re.compile(
    rf"""(?!\\?(?:sin|cos|tan|log|ln|exp)\b)
    (?: (?:\\Delta\ ?)?(?:[a-zA-Z]|{GREEK_LETTER}|\\(?:max|min|det|gcd)
          | [A-Za-z][a-z]{{2,}}(?<!xyz)(?<!abc)(?:\ [a-z]+)*)
        (?:_\{{[^{{}}]+\}})? (?:'+|\^\{{(?:-1|\*)\}}(?=\())? (?:\([^()]+\))?       # x, a_{{n}}, f'(x), Area
    | (?:m?\\angle\ ?)[A-Z]{{1,3}} | [A-Z]{{2,4}} | \|[A-Z]{{1,2}}\| | \[[A-Z]{{1,6}}\]  # geometry
    | \\(?:overline|vec|hat|bar)\{{[a-zA-Z]{{1,2}}\}}
    | (?:E|\\mathbb\{{[EP]\}})[(\[][^()\[\]]+[)\]] | \\det\ [A-Z] | \\\|[a-zA-Z]\\\|
    | \\frac\{{d[a-zA-Z]\}}\{{d[a-z]\}} | d[a-zA-Z]/d[a-z]
    | \([a-zA-Z](?:,[a-zA-Z])+\) )""",
    re.VERBOSE,
)
LABELLED_CHOICE = re.compile(
    r"(?:(?i:option|choice) ?)?(?:\(([A-Za-j])\)|\[([A-J])\]|([A-J])[.):]|(?<=[ne] )([A-J])\b)[.:]?"
    r"(?:$|(?: |(?<=\))(?=\d))(?!(?:and|or)\b)(?!(?:.*[ ,;])?(?:\([B-Jb-j]\)|[B-J][.):](?! ?[a-z])))(.+))"
)
"""Matches a choice's letter with its punctuation, and any text after it, which is the last group."""

_APPROXIMATION = re.compile(
    r"^(?:\\approx|\\sim|(?i:approximately|approx\.?|about|roughly|exactly))(?![a-zA-Z]) ?"
    r"|(?<=.) ?\((?:approx(?:imately|\.)?|(?:\\approx|approximately |about )[^()]+)\)$"
)
_BRACKETED = re.compile(r"(\\\{|[(\[{]|\\langle)(.*?)(\\\}|[)\]}]|\\rangle)")
_MATRIX = re.compile(
    r"\\begin\{[pb]?matrix\}(.*)\\end\{[pb]?matrix\}"
    r"|[(\[]\\begin\{(?:matrix|array\}\{[clr]+)\}(.*)\\end\{(?:matrix|array)\}[)\]]"
)
_PLUS_OR_MINUS = re.compile(r"\\pm(?![a-zA-Z]) ?")
_VARIABLE = re.compile(rf"(?<![\\a-zA-Z])(?![ei](?![a-zA-Z]))[a-zA-Z]|{GREEK_LETTER}")
_REVERSED_INEQUALITIES = {">": "<", r"\geq": r"\leq"}


class _Key(NamedTuple):
    value: str
    name: str = ""
    unit: str = ""
    conjunction: str = ""

    def serialize(self) -> str:
        return "\t".join(self).rstrip("\t") or "'"

    def embed(self) -> str:
        """Return the key as part of a larger value, where its qualifiers are no longer optional."""
        return f"<{'|'.join(self)}>" if any(self[1:]) else self.value


def same(a: str, b: str) -> bool:
    """Return whether two answers are mathematically equal. Answers that may differ are not."""
    return a == b or match_keys(compute_key(a), compute_key(b))


def match_keys(first_key: str, second_key: str) -> bool:
    """Return whether two keys have the same value and no conflicting qualifier."""
    first, second = first_key.split("\t"), second_key.split("\t")
    return first[0] == second[0] and all(
        a == b or not a or not b for a, b in zip(first, second, strict=False)
    )


def compute_key(answer: str) -> str:
    """Return the key of `answer`. Thread-safe; may block on SymPy for up to its timeout."""
    try:
        return compute_cached_key(answer)
    except WorkerError:
        return _compute_key(answer, lambda formula: None)


@lru_cache(maxsize=65_536)
def compute_cached_key(answer: str) -> str:
    """Return the key of `answer`. Raises `WorkerError`, which is not cached, if SymPy times out."""
    return _compute_key(answer, canonicalize_formula)


def try_compute_key(answer: str) -> str | None:
    """Return the key of `answer` without blocking, or None if it needs SymPy."""
    formulas: list[str] = []
    key = _compute_key(answer, formulas.append)
    return None if formulas else key


def is_constant(expression: str) -> bool:
    """Return whether a normalized expression has no variables and no words, apart from its unit."""
    value = split_unit(expression).value
    return parse_number(value) is not None or not _VARIABLE.search(value)


def _compute_key(answer: str, canonicalize: Canonicalizer) -> str:
    if len(answer) > MAX_ANSWER_LENGTH:
        return repr(answer)
    return _KeyBuilder(canonicalize).parse_answer(normalize_notation(answer)).serialize()


class _KeyBuilder:
    """Parses the structure of a normalized answer: lists, relations, brackets, and values with units."""

    def __init__(self, canonicalize: Canonicalizer) -> None:
        self._canonicalize = canonicalize

    def parse_answer(self, answer: str) -> _Key:
        if choice := LABELLED_CHOICE.fullmatch(answer):
            letter = self._parse_quantity(next(filter(None, choice.groups()))).value
            if not choice[5]:
                return _Key(letter)
            text_key = self._parse_list(choice[5])
            return _Key(letter, name=text_key.value, unit=text_key.unit)
        key = self._parse_list(answer)
        # At the top level, a set is the same as the list of its elements.
        is_set = key.value.startswith("set{") and key.value.endswith("}")
        return key._replace(value=key.value[4:-1]) if is_set else key

    def _parse_list(self, text: str) -> _Key:
        items, separators = split_top_level(text, LIST_SEPARATOR)
        if len(items) == 1 and len(_PLUS_OR_MINUS.findall(text)) != 1:
            return self._parse_relation(text)
        keys = self._parse_items(items)
        conjunctions = [separator.strip(",; ") for separator in separators]
        if len(keys) == 1 or (conjunctions == ["or"] and len(set(keys)) == 1):  # As in "1/2 or 0.5".
            return keys[0]
        names = {key.name for key in keys}
        has_one_name = len(names) == 1 or names == {keys[0].name, ""}
        # Two kinds of separator, or a repeated name, divide the list into sublists, so its order matters.
        has_sublists = (
            len(set(conjunctions) - {""}) > 1
            or {",", ";"} <= set(separators)
            or (not has_one_name and len(names) < len(keys))
        )
        if has_sublists:
            return _Key(f"sequence({';'.join([*(key.embed() for key in keys), *separators])})")
        key = _combine_unordered(keys) if has_one_name else _combine_assignments(keys)
        # The roots of an equation are the same whether "and" or "or" joins them.
        is_enumeration = has_one_name and not re.search(rf"{INEQUALITY}|\\in\b", text)
        if is_enumeration and all(is_constant(item.rpartition("=")[2]) for item in items):
            return key
        return key._replace(conjunction=max(conjunctions, default=""))

    def _parse_items(self, items: Sequence[str]) -> list[_Key]:
        """Return the keys of list items. An item with one `\\pm` has two."""
        keys = []
        for item in items:
            if len(_PLUS_OR_MINUS.findall(item)) == 1 and not re.search(rf"\\\{{|{INEQUALITY}", item):
                keys += [self._parse_relation(_PLUS_OR_MINUS.sub(sign, item)) for sign in "+-"]
            else:
                keys.append(self._parse_relation(item))
        return keys

    def _parse_relation(self, text: str) -> _Key:
        text = _APPROXIMATION.sub("", text)
        sides, operators = split_top_level(text, f"{EQUALS}|{INEQUALITY}")
        if not operators:
            return self._parse_expression(text)
        if not all(re.fullmatch(EQUALS, operator) for operator in operators):
            return self._parse_inequality(sides, operators)
        if operators[-1] == r"\approx" and not NAME.fullmatch(sides[-2]) and is_constant(sides[-2]):
            exact_key = self._parse_equation(sides[:-1])
            return exact_key._replace(unit=exact_key.unit or split_unit(sides[-1]).unit)
        if r"\in" in operators and not NAME.fullmatch(sides[0]):
            return self._parse_inequality(sides, operators)
        return self._parse_equation(sides)

    def _parse_inequality(self, sides: list[str], operators: list[str]) -> _Key:
        values = [self._parse_expression(side).embed() for side in sides]
        if all(operator in _REVERSED_INEQUALITIES for operator in operators):
            values, operators = values[::-1], [_REVERSED_INEQUALITIES[sign] for sign in reversed(operators)]
        elif operators == [r"\neq"]:
            values.sort()
        return _Key(f"relation({';'.join([*values, *operators])})")

    def _parse_equation(self, sides: list[str]) -> _Key:
        """Read `name = value` and worked arithmetic as their value, and any other equation as a whole."""
        if len(sides) == 2 and NAME.fullmatch(sides[1]) and not NAME.fullmatch(sides[0]):
            sides = sides[::-1]
        *left_sides, last_side = sides
        names = [side for side in left_sides if NAME.fullmatch(side)]
        if is_constant(last_side) and (names == left_sides or is_constant(left_sides[-1])):
            is_rounded = bool(left_sides) and self._is_rounding(last_side, left_sides[-1])
            key = self._parse_expression(left_sides[-1] if is_rounded else last_side)
            unit = key.unit or split_unit(last_side).unit
            return key._replace(name="=".join(sorted(names)) or key.name, unit=unit)
        is_definition = (
            names == sides[:1]
            and not (len(names[0]) == len(last_side) == 1)
            and not re.search(rf"(?<![\\a-zA-Z]){re.escape(names[0])}(?![a-zA-Z]{{2}}|_)", last_side)
        )
        if is_definition:
            return self._parse_expression(last_side)._replace(name=names[0])
        return _Key(f"equation({';'.join(sorted(self._parse_expression(side).embed() for side in sides))})")

    def _is_rounding(self, decimal: str, expression: str) -> bool:
        """Return whether `decimal` is the value of `expression`, rounded, as in `\\frac{1}{3} = 0.33`."""
        if not (rounded := re.fullmatch(r"-?\d*\.(\d+)", split_unit(decimal).value)):
            return False
        exact = parse_number(self._parse_expression(expression).value)
        return exact is not None and round(exact, len(rounded[1])) == parse_number(rounded[0])

    def _parse_expression(self, text: str) -> _Key:
        operands, _ = split_top_level(text, r"\\cup(?![a-zA-Z])")
        if len(operands) > 1:
            return _Key(
                f"union({';'.join(sorted(self._parse_expression(part).embed() for part in operands))})"
            )
        value, unit = split_unit(text)
        key = self._parse_matrix(value) or self._parse_brackets(value)
        return key._replace(unit=f"{key.unit} {unit}".strip()) if key else self._parse_quantity(text)

    def _parse_matrix(self, text: str) -> _Key | None:
        matrix = _MATRIX.fullmatch(text)
        if not matrix or r"\begin" in (body := matrix[1] or matrix[2] or ""):
            return None
        rows = (row.split("&") for row in re.split(r"\\cr(?![a-zA-Z])", body) if row.strip())
        row_keys = (",".join(self._parse_expression(cell.strip()).embed() for cell in row) for row in rows)
        return _Key(f"matrix({';'.join(row_keys)})")

    def _parse_brackets(self, text: str) -> _Key | None:
        """Return the key of a set, a tuple or an interval, or None if `text` is none of these."""
        if not (brackets := _BRACKETED.fullmatch(text)):
            return None
        opener, content, closer = brackets.groups()
        if not split_top_level(f"{content},", ",")[1]:  # The first bracket closes early, as in (a)(b).
            return None
        items, _ = split_top_level(content, ",")
        if opener == "\\{" or (opener == "{" and len(items) > 1):
            if re.search(r"[|:]|\\ldots|\.\.\.", content):  # Set-builder notation or a sequence.
                return None
            key = _combine_unordered(list(dict.fromkeys(self._parse_items(items))))
            is_nested = len(items) == 1 and re.match(r"\\?\{|\\emptyset|\[|\(.*\]", content)
            return key._replace(value=f"{'nested' if is_nested else 'set'}{{{key.value}}}")
        if len(items) == 1:
            return self._parse_expression(content) if opener + closer in ("()", "{}") else None
        keys = [self._parse_relation(item) for item in items]
        if all(key.name for key in keys) and opener + closer == "()":
            return _combine_assignments(keys)
        values, unit = _factor_out_unit(keys)
        return _Key(opener + ",".join(values) + closer, unit=unit)

    def _parse_quantity(self, text: str) -> _Key:
        value, unit = split_unit(text)
        return _Key(compute_value_key(unwrap_text(value), self._canonicalize), unit=unit)


def _factor_out_unit(keys: Sequence[_Key]) -> tuple[list[str], str]:
    """Return the embedded keys and their common unit. A unit on the last item alone applies to all."""
    units = {key.unit for key in keys[:-1]}
    if units <= {""} or units == {keys[-1].unit}:
        return [key._replace(unit="").embed() for key in keys], keys[-1].unit
    return [key.embed() for key in keys], ""


def _combine_unordered(keys: Sequence[_Key]) -> _Key:
    """Combine the items of a list or a set. A name on the first item applies to the items that have none."""
    name = keys[0].name if all(key.name in ("", keys[0].name) for key in keys) else ""
    values, unit = _factor_out_unit([key._replace(name="") if name else key for key in keys])
    is_sequence = any(value in ("'\\ldots", "'...") for value in values)
    return _Key(",".join(values if is_sequence else sorted(values)), name, unit)


def _combine_assignments(keys: Sequence[_Key]) -> _Key:
    """Combine assignments to different names, so that each value stays with its name."""
    keys = sorted(keys, key=lambda key: (key.name, key.value))
    names = [key.name for key in keys]
    values, unit = _factor_out_unit([key._replace(name="") for key in keys])
    if all(len(name) == 1 for name in names) and all(ord(b) - ord(a) == 1 for a, b in pairwise(names)):
        return _Key(f"({','.join(values)})", f"({','.join(names)})", unit)  # x=2, y=7 is the point (2, 7).
    assignments = ",".join(f"{name}={value}" for name, value in zip(names, values, strict=True))
    if all(re.fullmatch(rf"{re.escape(names[0][:1])}_\{{\d\}}", name) for name in names):
        return _Key(",".join(sorted(values)), assignments, unit)  # Numbered roots are also a plain list.
    return _Key(f"assignments({assignments})", unit=unit)
