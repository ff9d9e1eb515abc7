"""Compares the project's LaTeX parser with SymPy's two and with Math-Verify's.

    uv pip install --target /tmp/parsers 'math-verify[antlr4_11_0]' lark
    PYTHONPATH=/tmp/parsers .venv/bin/python -m benchmarks.parsers POOL.jsonl...

Each parser gets the pools' distinct formulas, after the project's normalization, and then pairs of different
answers. A pair is a false merge if the parser returns equal expressions for both.
"""

import json
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import sympy
from latex2sympy2_extended import latex2sympy
from sympy.parsing.latex import parse_latex

from benchmarks.arguments import build_parser
from thoughtbeam.answers.latex import parse_formula
from thoughtbeam.answers.normalization import normalize_notation

Parser = Callable[[str], Any]
PARSERS: dict[str, Parser] = {
    "thoughtbeam": parse_formula,
    "SymPy, ANTLR (strict)": partial(parse_latex, strict=True),
    "SymPy, Lark": partial(parse_latex, backend="lark"),
    "Math-Verify": partial(latex2sympy, normalization_config=None),
}
DIFFERENT_PAIRS = [
    ("2e3", "3e2"),
    ("3 east", "3 seat"),
    ("3 listen", "3 silent"),
    ("52_{8}", "52_{9}"),
    ("52_{8}", "52"),
    ("2R+r", "3r"),
    (r"2\frac{1}{2}", "1"),
    ("2 3", "6"),
    ("2 3", "23"),
    ("2 3", "5"),
    ("2(3)", "5"),
    ("3-5", "10-12"),
    ("2027-03-04", "2027-04-03"),
    ("3:30", "1:10"),
    ("CO2", "C2O"),
    ("5!!", "(5!)!"),
    (r"\log 100", r"\ln 100"),
    ("0.33333333333333333333", "0.33333333333333333334"),
    ("f(2)", "2f"),
    (r"x'+1", "x+1"),
]


def try_parse(parser: Parser, formula: str) -> Any:
    """Return the parsed expression, or None if the parser raises an error or returns an ambiguous parse."""
    try:
        expression = parser(formula)
    except Exception:
        return None
    return expression if isinstance(expression, sympy.Expr) else None


def is_merged(parser: Parser, pair: tuple[str, str]) -> bool:
    first, second = (try_parse(parser, formula) for formula in pair)
    return first is not None and second is not None and sympy.simplify(first - second) == 0


def main() -> None:
    argument_parser = build_parser(__doc__)
    argument_parser.add_argument("pools", nargs="+", type=Path)
    answers = {
        normalize_notation(trace["answer"])
        for path in argument_parser.parse_args().pools
        for line in path.read_text().splitlines()
        for trace in json.loads(line)["traces"]
        if trace["answer"]
    }
    # Plain numbers, lists and equations never reach a parser whole. Nested powers can hang one.
    skip_pattern = re.compile(r"^-?[\d.]+$|^-?\\frac\{\d+\}\{\d+\}$|[,=]|\^\{[^}]*\^|\^\{\d{4}")
    formulas = sorted(answer for answer in answers if not skip_pattern.search(answer))
    for name, parser in PARSERS.items():
        try_parse(parser, r"\sqrt{2}")
        cpu_seconds, parsed_count = [], 0
        for formula in formulas:
            start_time = time.process_time()
            parsed_count += try_parse(parser, formula) is not None
            cpu_seconds.append(time.process_time() - start_time)
        merged_pairs = [pair for pair in DIFFERENT_PAIRS if is_merged(parser, pair)]
        median_milliseconds = 1000 * statistics.median(cpu_seconds)
        print(
            f"{name}: parsed {parsed_count} of {len(formulas)}, median {median_milliseconds:.2f}"
            f" ms of CPU, {len(merged_pairs)} of {len(DIFFERENT_PAIRS)} pairs merged: {merged_pairs}",
            flush=True,
        )


if __name__ == "__main__":
    main()
