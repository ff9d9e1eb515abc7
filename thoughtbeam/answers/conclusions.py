"""Reads the value that concludes a reply with no stated answer, and ignores stray numbers."""

import re

from thoughtbeam.answers.normalization import MAX_ANSWER_LENGTH
from thoughtbeam.answers.prose import Span, find_values, get_result, remove_emphasis, split_sentences

_CODE_BLOCK = re.compile(r"^ *+(?:```|~~~)[^\n]*+\n(.*?)(?:^ *+(?:```|~~~)|\Z)", re.MULTILINE | re.DOTALL)
_ANSWER_BLOCK = re.compile(r"[-\d.,/ ]{1,40}\n|[A-J]\n|\{\s*+\"answer\":[^{}]*\}\n")
_CODE_START = re.compile(
    r"""^[ \t]*+(?: def\ \w+\( | class\ \w+[:(] | import\ \w+$ | from\ [\w.]+\ import
    | \#include | print\( | console\. | SELECT\  | (?:int|const|var|function)\ \w+\ ?[=(]
    | for\ \w+\ in\ \S+:$ | \w++\ =\ (?:sum|len|list|input)\( )
    [^\n]*+ (?:\n[ \t][^\n]*+)*+""",
    re.MULTILINE | re.VERBOSE,
)
"""Matches a line of code outside a fence, with the indented lines after it."""
_DESCRIBES_CODE = re.compile(
    r"`[^`\n]{0,40}[a-z][^`\n]{0,40}`|\b(?:function|method) returns\b|\b(?:code|script)\b"
)
_PROGRAM_OUTPUT = re.compile(r"(?i)\b(?:(?:output|result) (?:is|was)|prints|outputs):? $")

_CONCLUSION = re.compile(
    r"(?i)(?:^|[,;] |and )(?:so|thus|hence|therefore|finally|consequently|altogether)\b"
    r"|\b(?:total|in all|we (?:get|have|find|obtain)|equals)\b|所以|因此"
)
_CALCULATION = re.compile(r"=|\d ?[+*/\u00d7\u00f7] ?\$?\d|\d [-x] \$?\d|\\frac")
_CLOSING_REMARK = re.compile(
    r"(?i)\b(?:let me know|hope|feel free|(?:i|we) (?:have )?(?:double-)?(?:checked|verified)"
    r"|for (?:example|instance)|for more|^see|good luck|thanks?)\b|e\.g\.|https?:|[?:]$"
)
_NO_CONCLUSION = re.compile(
    r"\bI(?: am|'m)? (?:can ?not|can't|unable|sorry|not sure|do not|don't)\b"
    r"|\b(?:depends|wrong|incorrect)\b|^Here (?:is|are)\b"
)
_LABEL_BEFORE = re.compile(
    r"(?:(?i:\b(?:step|chapter|section|page|figure|table|line|version|part|item|rule|case|question|problem"
    r"|equation|theorem|port|error|room|level|python|no\.|not)) |[a-zA-Z]-|#|\d\.)$"
)
_PROPER_NOUN_BEFORE = re.compile(r"[\w,] [A-Z][a-zA-Z]+ $")
_YEAR = re.compile(r"(?i)\b(?:in|since|until|by|from|around|after|before) (?:1\d|20)\d\d$")
_NOT_A_QUANTITY = re.compile(
    r"""(?:\$|\\\()?(?:O|\\?Theta|\\mathcal\{O\}|\u0398|\u03a9)\(.*  # a complexity class
    | \[\d+\] | [a-zA-Z]+-?\d[\w.]*                                   # a citation; an identifier
    | \d+(?:st|nd|rd|th|D) | \d{4}s                                   # an ordinal; a decade
    | \d+\.\d+\.\d.* | \d+(?:-\d+)+                                   # a version; a range""",
    re.VERBOSE,
)
_MAX_SHORT_REPLY_WORDS = 12


def remove_code(reply: str) -> tuple[str, bool]:
    """Return `reply` without its code, and whether it had any. A block that holds only an answer stays."""
    text = _CODE_BLOCK.sub(lambda block: block[1] if _ANSWER_BLOCK.fullmatch(block[1]) else "```", reply)
    text = _CODE_START.sub("```", text)
    return text.replace("```", "(code)."), "```" in text


def find_concluding_value(text: str, has_code: bool) -> str | None:
    """Return the last value of the last sentence, if the reply gives evidence that it is a result.

    After code, only a stated program output counts.
    """
    sentences = split_sentences(text[-2 * MAX_ANSWER_LENGTH :])
    while sentences and _CLOSING_REMARK.search(sentences[-1]) and not _CONCLUSION.match(sentences[-1]):
        sentences.pop()
    has_calculation = bool(_CALCULATION.search(text))
    for marked_sentence in reversed(sentences[-2 if has_calculation else -1 :]):
        sentence = re.sub(r"^\d+[.)] (?=\D)", "", remove_emphasis(marked_sentence))
        if len(sentence) > MAX_ANSWER_LENGTH or _NO_CONCLUSION.search(sentence):
            return None
        if span := _select_value(sentence, bold_text=" ".join(marked_sentence.split("**")[1::2])):
            if has_code or (not has_calculation and _DESCRIBES_CODE.search(marked_sentence)):
                is_result = bool(_PROGRAM_OUTPUT.search(sentence[: span.start]))
            else:
                is_result = has_calculation or _is_stated_as_result(sentence, span, text)
            return get_result(sentence[slice(*span)], keeps_equation=False) if is_result else None
    return None


def _select_value(sentence: str, bold_text: str) -> Span | None:
    """Return the last quantity of `sentence` that is in bold, or else its last quantity."""
    spans = [span for span in find_values(sentence) if _is_quantity(sentence, span)]
    bold_values = tuple(bold_text[slice(*span)] for span in find_values(bold_text))
    bold_spans = [span for span in spans if sentence.startswith(bold_values, span.start)]
    return (bold_spans or spans)[-1] if spans else None


def _is_quantity(sentence: str, span: Span) -> bool:
    """Return whether `span` is a quantity, as opposed to a label, a year or part of a word."""
    return not (
        _LABEL_BEFORE.search(sentence[: span.start])
        or _NOT_A_QUANTITY.fullmatch(sentence[slice(*span)])
        or _YEAR.search(sentence[: span.end])
        or re.match(r"-?[a-zA-Z]|\.\d", sentence[span.end :])
    )


def _is_stated_as_result(sentence: str, span: Span, text: str) -> bool:
    """Return whether `span` is in a conclusion, is its sentence's predicate, or is in a short reply."""
    before, after = sentence[: span.start], sentence[span.end :]
    is_predicate = re.search(r"\b(?:is|are|be):? $|^$", before) and len(after.split()) < 2
    is_short_reply = len(text.split()) <= _MAX_SHORT_REPLY_WORDS and not _PROPER_NOUN_BEFORE.search(before)
    return bool(_CONCLUSION.search(sentence) or is_predicate or is_short_reply)
