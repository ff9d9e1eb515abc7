"""Rewrites LaTeX, Unicode and plain-text mathematics in one notation, without changing its meaning."""

import re
import unicodedata
from collections.abc import Callable

MAX_ANSWER_LENGTH = 300
"""The maximum length of an answer, in characters. Longer ones are compared as plain strings."""

DEGREE = "\u00b0"
FUNCTION_NAME = r"(?:sqrt|exp|ln|log|(?:arc)?(?:sin|cos|tan)h?|cot|sec(?=\()|csc)"
_GREEK_NAME = (
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|rho|sigma|tau|phi|chi|psi|omega"
)
GREEK_LETTER = rf"\\(?:var)?(?i:{_GREEK_NAME})(?![a-zA-Z])"
BRACED = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+"
"""Matches the content of a pair of braces, with up to two nested levels."""

_UNICODE_SYMBOLS = {
    **dict.fromkeys("\u2212\u2013\u2010\u2011", "-"),
    **dict.fromkeys("\u00b7\u22c5", r"\cdot "),
    **dict.fromkeys("\u2264\u2a7d", r"\leq "),
    **dict.fromkeys("\u2265\u2a7e", r"\geq "),
    **dict.fromkeys("\u200b\ufeff", ""),
    "\u00d7": r"\times ",
    "\u00f7": r"\div ",
    "\u00b1": r"\pm ",
    "\u03c0": r"\pi ",
    "\u2026": r"\ldots ",
    "\u2044": "/",
    "\u2205": r"\emptyset ",
    "\u2208": r"\in ",
    "\u221a": r"\sqrt ",
    "\u221b": r"\sqrt[3]",
    "\u221e": r"\infty ",
    "\u2220": r"\angle ",
    "\u222a": r"\cup ",
    "\u2248": r"\approx ",
    "\u2260": r"\neq ",
    "\u2308": r"\lceil ",
    "\u2309": r"\rceil ",
    "\u230a": r"\lfloor ",
    "\u230b": r"\rfloor ",
    "\u3001": ",",
    "\u3002": ".",
    "\u00b5": r"\mu ",
    "\u2126": r"\Omega ",
    **{
        unicodedata.lookup(f"GREEK {case} LETTER {name.replace('lambda', 'lamda')}"): f"\\{command} "
        for name in _GREEK_NAME.split("|")
        for case, command in (("SMALL", name), ("CAPITAL", name.capitalize()))
    },
}
_UNICODE_TABLE = str.maketrans(_UNICODE_SYMBOLS)
SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074-\u207b\u207f"
VULGAR_FRACTIONS = "\u00bc-\u00be\u2150-\u215e"

_COMMAND_SYNONYMS = {
    **dict.fromkeys(("dfrac", "tfrac", "cfrac", "nicefrac", "sfrac"), r"\frac"),
    **dict.fromkeys(("dbinom", "tbinom"), r"\binom"),
    **dict.fromkeys(("le", "leqslant", "leqq"), r"\leq"),
    **dict.fromkeys(("ge", "geqslant", "geqq"), r"\geq"),
    **dict.fromkeys(("vert", "lvert", "rvert", "mid"), "|"),
    **dict.fromkeys(("dots", "cdots"), r"\ldots"),
    **dict.fromkeys(("simeq", "thickapprox"), r"\approx"),
    **dict.fromkeys(("degree", "textdegree"), DEGREE),
    **dict.fromkeys(("quad", "qquad", "enspace", "thinspace"), " "),
    **dict.fromkeys(("left", "right", "displaystyle", "textstyle", "bf", "limits"), ""),
    **dict.fromkeys(("small", "large", "Large", "LARGE", "huge", "Huge"), ""),
    **{size + side: "" for size in ("big", "Big", "bigg", "Bigg") for side in ("", "l", "r")},
    **dict.fromkeys(("textrm", "textnormal", "textup", "textbf", "textit", "textsf", "texttt"), r"\text"),
    **dict.fromkeys(("mathrm", "mbox", "hbox", "si", "operatorname", "emph"), r"\text"),
    **dict.fromkeys(
        ("boldsymbol", "pmb", "bm", "mathit", "mathsf", "underline", "boxed", "fbox", "ce"), r"\mathbf"
    ),
    "ne": r"\neq",
    "lt": "<",
    "gt": ">",
    "lbrace": r"\{",
    "rbrace": r"\}",
    "varnothing": r"\emptyset",
    "varphi": r"\phi",
    "varepsilon": r"\epsilon",
    "ast": "*",
    "colon": ":",
    "lor": " or ",
    "land": " and ",
    "euro": "\u20ac",
    "pounds": "\u00a3",
    "AA": "\u00c5",
}
_ARGUMENT = rf"\s*(?:\{{({BRACED})\}}|(\\[a-zA-Z]+|[a-zA-Z\d]))"
_INFIX_COMMAND = r"\\(over|choose)(?![a-zA-Z])"
_PREFIX_COMMANDS = {"over": r"\frac", "choose": r"\binom"}
_BEFORE_ARGUMENT = re.compile(r"(?:\\(?:frac|binom) ?\w?|\\sqrt|[_^}\]]) ?$")

Replacement = str | Callable[[re.Match[str]], str]


def _compile_rules(*rules: tuple[str, Replacement]) -> list[tuple[re.Pattern[str], Replacement]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


def _apply_rules(rules: list[tuple[re.Pattern[str], Replacement]], text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _brace_arguments(match: re.Match[str]) -> str:
    """Rewrite `\\frac12` as `\\frac{1}{2}`, at every nesting level."""
    arguments = (match[index] or match[index + 1] or "" for index in (2, 4))
    return match[1] + "".join(f"{{{_TWO_ARGUMENTS.sub(_brace_arguments, text)}}}" for text in arguments)


def _rewrite_infix_commands(match: re.Match[str]) -> str:
    """Rewrite `{a \\over b}` as `\\frac{a}{b}`, and `{a \\choose b}` as `\\binom{a}{b}`, at any depth."""
    open_groups = [""]
    for token in re.split(r"(\\.|[{}])", match[0]):
        if token == "{":
            open_groups.append("")
        elif token == "}" and len(open_groups) > 1:
            content = open_groups.pop()
            keeps_braces = True
            if len(parts := re.split(_INFIX_COMMAND, content)) == 3:
                content = f"{_PREFIX_COMMANDS[parts[1]]}{{{parts[0]}}}{{{parts[2]}}}"
                keeps_braces = bool(_BEFORE_ARGUMENT.search(open_groups[-1]))
            open_groups[-1] += f"{{{content}}}" if keeps_braces else content
        else:
            open_groups[-1] += token
    return "{".join(open_groups)


def _unwrap_unless_unit(match: re.Match[str]) -> str:
    """Unwrap `\\text{}`, except where it marks a short symbol after a value as a unit and not a variable."""
    follows_value = re.search(r"(?:[\d})\u00b0]|\\pi|[\d}] ?\\frac\{) *$", match.string[: match.start()])
    if follows_value and re.match(r" *(?!(?:or|to|[ei])\b)[a-zA-Z]{1,2}(?![a-zA-Z.])", match[1]):
        return rf"\text{{{match[1].strip()}}}"
    return f" {match[1]} "


def _unwrap_font(match: re.Match[str]) -> str:
    """Unwrap `\\mathbf{}` at every nesting level, without joining its content to a preceding command."""
    content = _FONT.sub(_unwrap_font, match[2])
    return f"{match[1]} {content}" if match[1] else content


def _compact_space(match: re.Match[str]) -> str:
    """Keep a space only beside a word, between alphanumeric characters, or after a choice's label."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    is_significant = (
        (before[-1].isalnum() and after[0].isalpha())
        or (before[-1].isdigit() and after[0].isdigit())
        or (after[0] not in ",;:=^_/)}]" and re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}[,;:.]?$", before))
        or (before[-1] not in "=/({[" and re.match(r"[a-zA-Z]{2}", after))
        or (re.search(r"\d,$", before) and re.match(r"\d{3}", after))
        or re.fullmatch(r"\(?[A-Za-z][.):]", before)
    )
    return " " if is_significant else ""


_TWO_ARGUMENTS = re.compile(rf"(\\frac|\\binom){_ARGUMENT}{_ARGUMENT}")
_FONT = re.compile(rf"(\\[a-zA-Z]+)?\\mathbf ?\{{({BRACED})\}}")
_TEXT = re.compile(rf"\\text ?\{{({BRACED})\}}")

_UNICODE_RULES = _compile_rules(
    (rf"[{SUPERSCRIPTS}]+", r"^{\g<0>}"),
    (r"[\u2080-\u2089]+", r"_{\g<0>}"),
    (rf"[{VULGAR_FRACTIONS}]", r" \g<0>"),
    (r"\u00ba", DEGREE),
    (r"[\u2102\u2115\u211a\u211d\u2124]", r"\\mathbb{\g<0>}"),
    (r"(?:\d\u0305)+", lambda match: rf"\overline{{{match[0][::2]}}}"),
    (r"(?s).+", lambda match: unicodedata.normalize("NFKC", match[0]).translate(_UNICODE_TABLE)),
)
_MARKUP_RULES = _compile_rules(
    (r"\\\\(?:\[[\d.]+[a-z]{2}\])?(?=.*\\end)", r"\\cr "),
    (r"\\(?:color|hspace)\{[^{}]*\}", ""),
    (r"\\textcolor\{[^{}]*\}", r"\\mathbf"),
    (r"\\SI\{([^{}]*)\}", r"\1 \\text"),
    (r"\\(mathbf|mathbb|mathcal|vec|hat) (\w)", r"\\\1{\2}"),
    (r"\\([a-zA-Z]+)", lambda match: _COMMAND_SYNONYMS.get(match[1], match[0])),
    (r"(?<=\d)(?:\{,\}|,\\! *|\\,)(?=\d{3}(?!\d))", ""),
    (r"(?<!\\)\$\$?([^$]*[^$\\])\$\$?(?!\d)", r"\1"),
    (r"\\[()\[\]!]", ""),
    (r"^~", r"\\approx "),
    (r"\\[,;: ]|~", " "),
    (r"\\([$%])", r"\1"),
    (r"(?<=[\w)])\*\*(?=[\w(]|-\d)", "^"),
    (r"\*\*|`", ""),
    (r"^\*([^*]+)\*$", r"\1"),
    (r"(?<=\d)\\text\{([MB])\}", r"\1"),  # Directly after a number, these may mean million and billion.
    (r"\{\\rm (?=[^{}]*\})", r"\\text{"),
    (r"\\rm ([^{}]*)$", r"\\text{\1}"),
    (r"(?<=\d) (?=\\mathbf ?\{[a-zA-Z])", ""),  # A bold letter is a vector, and must not resemble a unit.
    (_FONT.pattern, _unwrap_font),
    (r"(?:\{\})?\^ *(?:\\circ|\{ *\\circ *\}|\u00b0)", DEGREE),
    (r"([_^])\\text ?\{(\w+)\}|([_^])\{\\text ?\{(\w+)\}\}", r"\1\3{\2\4}"),
    (_TEXT.pattern, _unwrap_unless_unit),
    (_TEXT.pattern, _unwrap_unless_unit),
    (r"\s+", " "),
    (r"^ | $", ""),
    (r"(?<![a-zA-Z]\.[a-zA-Z])(?<!\.) ?\.$", ""),
    (r"^\"(.*)\"$", r"\1"),
    (r"(?i)^(?:the )?(?:final )?answer(?: is\b| ?:)[ :]*", ""),
)
_NOTATION_RULES = _compile_rules(
    (r"\blog(\d+)(?=\()", r"log_{\1}"),
    (r"\bcbrt(?=\()", r"\\sqrt[3]"),
    (r"\babs\(([^()]+)\)", r"|\1|"),
    (r"\b(floor|ceil)\(([^()]+)\)", r"\\l\1 \2\\r\1 "),
    (
        r"(?<=\d) ?(?:\\text\{)?([ap](?=\.m| ?m\}?$)|[AP](?=\.?M))\.?[mM]\b\.?\}?",
        lambda match: f" {match[1].lower()}.m.",
    ),
    (rf"(?<![\\a-zA-Z])(?<!\\text\{{)({FUNCTION_NAME}(?= ?[(\d_^{{\\]| [a-z]\b)|pi(?![a-zA-Z]))", r"\\\1"),
    (r"(?i)(?<![\\a-z])(?:infinity|inf|oo)(?= ?(?:$|[,)\]]))", r"\\infty"),
    (r"(?<![\w)}\]])(?<![\w)}\]] )\+ ?(?=\\infty)", ""),
    (r"(?i)^(?:the )?empty set$|\\\{ ?\\\}|^\{ ?\}$", r"\\emptyset"),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup"),
    (r"<=(?!>)", r"\\leq "),
    (r">=", r"\\geq "),
    (r" !=|(?<=[a-z])!=|\\not ?=", r"\\neq "),
    (r"\+/-", r"\\pm "),
    (r"(?<=\d) ?[xX] ?(?=10 ?\^)|(?<=\d) x (?=\d)", r"\\times "),
    (rf"^.*{_INFIX_COMMAND}.*", _rewrite_infix_commands),
    (r"^([^=,]+)\\over(?![a-zA-Z])([^=,]+)$", r"\\frac{\1}{\2}"),
    (_TWO_ARGUMENTS.pattern, _brace_arguments),
    (r"\\sqrt ?(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
    (r"(?<=\d) ?(?:\^\{ ?(st|nd|rd|th) ?\}|\\text\{(st|nd|rd|th)\})", r"\1\2"),
    (r"\\log_(\d)(?=\d)", r"\\log_{\1}"),
    (r"([_^]) ?(-?\d+(?:\.\d+)?|[a-zA-Z])", r"\1{\2}"),
    (r"^\((\w+)\)(?=_\{\d+\}$)", r"\1"),
    (r"(?<=\d)(?: e ?(?=[-+])|e (?=[-+])|e(?=[-+] ))", r"\\cdot e"),  # Euler's number, not e-notation.
    (r"(?<![\d.])(?<!\d )\d{1,3}(?: \d{3})+(?!\d| \d|/)", lambda match: match[0].replace(" ", "")),
    (
        r"[(\[][^()\[\]]*[)\]]|\\\{.*\\\}|^\{.*\}$|(?<![\d./])(?<!\d,)([1-9]\d{0,2}(?:,\d{3})+)(?!\d|,\d)",
        lambda match: match[1].replace(",", "") if match[1] else match[0],
    ),
    (r"^ | $|(?<= ) ", ""),
    (r"(?<=.) (?=.)", _compact_space),
)


def normalize_notation(answer: str) -> str:
    """Remove markup, insignificant spaces and thousands separators, and use one spelling for each symbol."""
    if answer.isascii() and answer.removeprefix("-").isdigit():
        return answer
    answer = " ".join(answer.split())
    if not answer.isascii():
        answer = _apply_rules(_UNICODE_RULES, answer)
    return _apply_rules(_NOTATION_RULES, _apply_rules(_MARKUP_RULES, answer))


def unwrap_text(answer: str) -> str:
    """Remove the `\\text{}` that `normalize_notation` keeps around possible unit symbols."""
    return re.sub(r"(?<=\}) (?=[A-Z])", "", _TEXT.sub(r" \1", answer)).strip()


def split_top_level(text: str, separator: str) -> tuple[list[str], list[str]]:
    """Split `text` at matches of the pattern `separator` outside brackets. Return the parts and separators.

    If the brackets do not balance, the whole text is the only part.
    """
    parts, separators, start, depth = [], [], 0, 0
    for token in re.finditer(rf"([(\[{{]|\\begin)|([)\]}}]|\\end)|{separator}", text):
        depth += bool(token[1]) - bool(token[2])
        if depth < 0:
            break
        if depth == 0 and not token[2]:
            parts.append(text[start : token.start()].strip())
            separators.append(token[0].strip())
            start = token.end()
    return ([*parts, text[start:].strip()], separators) if depth == 0 else ([text], [])
