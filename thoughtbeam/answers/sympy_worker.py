"""The SymPy worker process. For each formula on stdin, it prints the canonical form or an empty line."""

import resource
import sys
from fractions import Fraction

import sympy

from thoughtbeam.answers.latex import parse_formula
from thoughtbeam.workers import READY

_MAX_MEMORY_BYTES = 2 << 30


def compute_canonical_form(formula: str) -> str:
    """Return a rational exactly, another number of ordinary size to 50 digits, and anything else expanded."""
    expression = parse_formula(formula)
    if expression.is_Rational:
        return str(expression)
    if expression.has(sympy.nan, sympy.zoo, sympy.AccumBounds):
        return ""
    if (
        expression.is_number
        and (value := expression.evalf(90, strict=True)).is_Float
        and 1e-15 < abs(value) < 1e15
    ):
        exact = Fraction(str(value))
        nearest = exact.limit_denominator(10**15)
        return str(nearest) if abs(exact - nearest) < 1e-70 else str(value.evalf(50))
    return str(sympy.expand(expression if expression.is_number else sympy.cancel(expression)))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    sys.set_int_max_str_digits(100_000)
    # SymPy imports modules lazily, which must not count towards the first formula's timeout.
    compute_canonical_form(r"\frac{1+\sqrt{3}}{\pi}")
    print(READY, flush=True)
    for line in sys.stdin:
        try:
            canonical_form = compute_canonical_form(line.strip())
        except Exception:  # SymPy raises many exception types.
            canonical_form = ""
        print(canonical_form, flush=True)


if __name__ == "__main__":
    main()
