"""Parses a normalized LaTeX formula into a SymPy expression, and rejects anything ambiguous.

General parsers guess, which merges different answers: they read words as products, and drop subscripts and
letter case. `benchmarks/parsers.py` compares them with this one.
"""

import re
from collections.abc import Callable

import sympy
from sympy import Expr

from thoughtbeam.answers.normalization import GREEK_LETTER

_MAX_EXPONENT = 10_000
_MAX_POWER_BITS = 300_000
_TOKEN = re.compile(
    rf"(?:[a-zA-Z]|{GREEK_LETTER})_\{{\w+\}}|\\[a-zA-Z]+|\d*\.?\d+(?:[eE][-+]?\d{{1,3}}(?![\d.]))?|\S"
)
_SYMBOL = re.compile(rf"(?:[a-zA-Z]|{GREEK_LETTER}|\\hbar|\\ell)(?:_\{{\w+\}})?")
_BRACKETS: dict[str, tuple[str, Callable[[Expr], Expr]]] = {
    "(": (")", sympy.sympify),
    "[": ("]", sympy.sympify),
    "{": ("}", sympy.sympify),
    "|": ("|", sympy.Abs),
    r"\lfloor": (r"\rfloor", sympy.floor),
    r"\lceil": (r"\rceil", sympy.ceiling),
}
_CONSTANTS = {r"\pi": sympy.pi, r"\infty": sympy.oo, "e": sympy.E, "i": sympy.I}
_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    **{
        rf"\{name}": getattr(sympy, name)
        for name in ("sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh", "exp", "ln")
    },
    **{rf"\arc{name}": getattr(sympy, f"a{name}") for name in ("sin", "cos", "tan")},
    r"\log": sympy.Function("log_"),  # The base may be 2, e or 10.
}
_MULTIPLY, _DIVIDE = ("*", r"\cdot", r"\times"), ("/", r"\div")
_AMBIGUOUS = re.compile(
    r"""(?<![\\a-zA-Z])[a-zA-Z]{3}                     # a word
    | (?<![\\a-zA-Z])[a-zA-Z]{1,2}\ \d                 # a short word, as in "3 to 5"
    | \d\ \d | \d\.\d+\.                               # adjacent numbers; a version
    | (?<![_^])\d\\frac\{\d+\}\{\d+\}                  # a mixed number, or a product
    | ^[\d.]+(?:-[\d.]+)+$ | ^\d+/\d+/\d+$             # a range, a score or a date
    | (?<![\\a-zA-Z])(?![eE])[a-zA-Z]{1,2}\d           # a chemical formula or a label
    | [A-Z][a-z]?_\{\d+\}[A-Z(]                        # a chemical formula
    | (?<![\\a-zA-Z])[a-zA-Z]\\times\ [a-zA-Z]         # a cross product
    | [A-Z]\^\{(?:-1|T)\}                              # a matrix
    | (?<![\\a-zA-Z])[fgA-Z](?:_\{\w+\})?[(\[]         # a function call, or a product
    """,
    re.VERBOSE,
)


def parse_formula(formula: str) -> Expr:
    """Return the expression. Raises `ValueError` if `formula` is unsupported, ambiguous or too large."""
    if ambiguous := _AMBIGUOUS.search(formula):
        raise ValueError(f"'{ambiguous[0]}' has more than one reading")
    parser = _Parser(_TOKEN.findall(formula))
    return parser.parse_until("")


class _Parser:
    """A recursive-descent parser, with one method for each precedence level."""

    def __init__(self, tokens: list[str]) -> None:
        self._tokens = tokens[::-1]  # The next token is last.
        self._closers: list[str] = []
        self._function_depth = 0

    def parse_until(self, closer: str) -> Expr:
        """Parse a sum and consume `closer`, which is "" for the end of the formula."""
        self._closers.append(closer)
        terms = [self._parse_product()]
        while self._peek() in ("+", "-"):
            terms.append(self._parse_product())
        if self._pop() != self._closers.pop():
            raise ValueError(f"'{closer}' is missing")
        return sympy.Add(*terms)

    def _parse_product(self) -> Expr:
        product = self._parse_signed()
        terminators = ("", "+", "-", self._closers[-1])
        while (operator := self._peek()) not in terminators:
            if operator in _MULTIPLY + _DIVIDE:
                self._pop()
            product *= self._parse_signed() ** (-1 if operator in _DIVIDE else 1)
            if operator in _DIVIDE and self._peek() not in terminators + _MULTIPLY + _DIVIDE:
                raise ValueError("the end of the denominator is ambiguous")
        return product

    def _parse_signed(self) -> Expr:
        if self._peek() in ("+", "-"):
            return (-1 if self._pop() == "-" else 1) * self._parse_signed()
        return self._parse_power()

    def _parse_power(self) -> Expr:
        base = self._parse_atom()
        if self._accept("!"):
            base = sympy.factorial(_check_magnitude(base))
        if self._function_depth and self._accept("\u00b0"):
            base *= sympy.pi / 180
        if not self._accept("^"):
            return base
        exponent = _check_magnitude(self._parse_atom())
        bit_count = max(abs(base.p), base.q).bit_length() if base.is_Rational else 0
        if exponent.is_number and bit_count * abs(exponent) > _MAX_POWER_BITS:
            raise ValueError(f"a power exceeds {_MAX_POWER_BITS} bits")
        return base**exponent

    def _parse_atom(self) -> Expr:
        token = self._pop()
        if token in _BRACKETS:
            closer, function = _BRACKETS[token]
            return function(self.parse_until(closer))
        if token[-1:].isdecimal():
            return sympy.Rational(token)
        if token == r"\frac":
            return self._parse_atom() / self._parse_atom()
        if token == r"\binom":
            return sympy.binomial(self._parse_atom(), _check_magnitude(self._parse_atom()))
        if token == r"\sqrt":
            degree = self.parse_until("]") if self._accept("[") else 2
            radicand = self._parse_atom()
            return sympy.sqrt(radicand) if degree == 2 else sympy.real_root(radicand, degree)
        if token in _FUNCTIONS:
            return self._parse_function(token)
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        if _SYMBOL.fullmatch(token):
            # SymPy prints its constants as E and I, so symbols of those names need others.
            return sympy.Symbol(f"{token}_" if token in ("E", "I") else token)
        raise ValueError(f"'{token}' is not supported")

    def _parse_function(self, name: str) -> Expr:
        """Parse a call. Without brackets, the argument is all following factors, as in `\\sin 2x`."""
        log_base = self._parse_atom() if name == r"\log" and self._accept("_") else None
        exponent = self._parse_atom() if self._accept("^") else sympy.Integer(1)
        if not exponent.is_positive:
            raise ValueError(f"a negative power of {name} may mean its inverse")
        self._function_depth += 1
        if self._peek() in _BRACKETS:
            factors = [self._parse_atom()]
        else:
            factors = [self._parse_power()]
            while _SYMBOL.fullmatch(self._peek()) or self._peek() in _CONSTANTS:
                factors.append(self._parse_power())
            if self._peek() == "/":
                raise ValueError(f"the end of the argument of {name} is ambiguous")
        self._function_depth -= 1
        argument = sympy.Mul(*factors)
        value = _FUNCTIONS[name](argument) if log_base is None else sympy.log(argument, log_base)
        return value ** _check_magnitude(exponent)

    def _peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _pop(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def _accept(self, token: str) -> bool:
        return self._peek() == token and bool(self._pop())


def _check_magnitude(exponent: Expr) -> Expr:
    if exponent.is_number and abs(exponent) > _MAX_EXPONENT:
        raise ValueError(f"an exponent or factorial argument exceeds {_MAX_EXPONENT}")
    return exponent
