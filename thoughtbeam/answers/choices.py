"""Finds the lettered choices in the text of a multiple-choice question."""

import re

_LABEL = re.compile(
    r"""\\(?:textbf|text|mathrm|mathbf|textrm)\ ?\{\ ?\((?P<latex>[A-Z])\)[\\ ~]{0,3}\}
    | (?:(?<![\w\\^'])|(?<=quad))(?:\*\*)?\((?P<parenthesized>[A-Za-z])\)(?:\*\*|[.:])?
    | (?:^[ \t]{0,8}(?:[-*]\ )?|(?<=\s))(?:\*\*)?(?:(?:Option\ )?(?P<plain>[A-Za-z])(?:\)|[.:](?=[\s*]))
        |\[(?P<bracketed>[A-Z])\])(?:\*\*)?""",
    re.VERBOSE | re.MULTILINE,
)
_TASK = re.compile(
    r"(?i)(?:find|show|prove|compute|calculate|determine|evaluate|explain|solve|derive|describe|write|give"
    r"|state|simplify|sketch|draw|list|express|verify|estimate|hence|what|how|why|which|is|does)\b[^\n]* "
)
_ASKS_FOR_CHOICE = re.compile(r"(?i)\b(?:which|choose|choices?|options?|select|letter|best)\b")
_INTRODUCES_CONDITIONS = re.compile(r"(?i)\b(?:each|satisf\w+|such that|conditions|properties)\b")
_WORKED_ANSWER = re.compile(r"(?:[Aa]nswer(?: is|:)|\nA:) \(?[A-J]\b")
_SPACING = re.compile(r"(?:\\q?quad|\\[\\,; ]|[\s~])+")
_LINE = re.compile(r"\s*[^\n]*")
_MIN_INLINE_CHOICES = 3
_MAX_CANDIDATE_LISTS = 4
_CONTEXT_LENGTH = 300

Labels = list[re.Match[str]]


def find_choices(question: str) -> tuple[str, ...]:
    """Return the texts of the choices lettered A, B, ... in `question`, or () if it lists none.

    Of several lists, as in a few-shot prompt, the last is returned. Time is linear in the question's length.
    """
    for labels in reversed(_find_label_lists(question)[-_MAX_CANDIDATE_LISTS:]):
        choices = _read_choices(question, labels)
        if all(choices):
            is_rejected = _are_subquestions(choices, labels[0]) or _is_example_or_dialogue(question, labels)
            return () if is_rejected else choices
    return ()


def _find_label_lists(question: str) -> list[Labels]:
    """Return each run of labels that are of one style and lettered consecutively from A."""
    runs: list[Labels] = []
    current_runs: dict[tuple[str | None, bool], Labels] = {}
    for label in _LABEL.finditer(question):
        letter = _get_letter(label)
        style = label.lastgroup, letter.islower()
        run = current_runs.get(style, [])
        # In a list of one choice a line, a label within a line is a reference: "Both (A) and (B)".
        is_reference = (
            bool(run)
            and _starts_line(run[-1])
            and not _starts_line(label)
            and "\n" not in question[max(run[-1].end(), label.start() - _CONTEXT_LENGTH) : label.start()]
        )
        if letter in "Aa" and not is_reference:
            runs.append([label])
            current_runs[style] = runs[-1]
        elif run and ord(letter) == ord(_get_letter(run[-1])) + 1:
            is_in_column = _get_preceding_text(label).endswith(("  ", "\t", "quad", "quad "))
            if len(run) == 1 or not is_reference or is_in_column:
                run.append(label)
    return [run for run in runs if _is_list(run)]


def _get_letter(label: re.Match[str]) -> str:
    return label[label.lastindex or 0]


def _get_preceding_text(label: re.Match[str], length: int = 12) -> str:
    return label.string[max(0, label.start() - length) : label.start()]


def _starts_line(label: re.Match[str]) -> bool:
    return not label.start() or _get_preceding_text(label).rstrip(" \t-*$").endswith("\n")


def _is_vertical(labels: Labels) -> bool:
    return len(labels) > 1 and all(map(_starts_line, labels[1:]))


def _is_list(labels: Labels) -> bool:
    """Return whether `labels` head the items of a list, as opposed to naming things in a sentence."""
    if _is_vertical(labels):
        return True
    # "A." also ends a sentence about a point A, so an inline list of that style must start a clause.
    is_dotted = labels[0].lastgroup == "plain" and not labels[0][0].endswith(")")
    starts_clause = _starts_line(labels[0]) or _get_preceding_text(labels[0]).rstrip().endswith(
        tuple(":?.)=")
    )
    return len(labels) >= _MIN_INLINE_CHOICES and (starts_clause or not is_dotted)


def _read_choices(question: str, labels: Labels) -> tuple[str, ...]:
    """Return the text after each label. The last choice ends with its line."""
    last_line = _LINE.match(question, labels[-1].end())
    assert last_line
    ends = [*(label.start() for label in labels[1:]), last_line.end()]
    texts = [_strip_spacing(question[label.end() : end]) for label, end in zip(labels, ends, strict=True)]
    if _is_vertical(labels):
        texts = [text.removesuffix("\n-") for text in texts]
    else:
        texts = [re.sub(r"(?:[,;]|(?:^|,? )(?:and|or))$", "", text) for text in texts]
    # One pair of dollar signs may enclose several choices, which leaves unpaired ones.
    for index, text in enumerate(texts):
        text = re.sub(r"\$\s{1,3}\$$", "", text)
        if (text.count("$") - text.count("\\$")) % 2 and not re.match(r"\$\d", text):
            text = text[:-1] if text.endswith("$") else text.removeprefix("$")
        texts[index] = _strip_spacing(text)
    return tuple(texts)


def _strip_spacing(text: str) -> str:
    """Remove whitespace and LaTeX spacing commands from both ends of `text`."""
    start, end = 0, len(text)
    for spacing in _SPACING.finditer(text):
        start = spacing.end() if spacing.start() == 0 else start
        end = spacing.start() if spacing.end() == len(text) else end
    return text[start:end]


def _are_subquestions(choices: tuple[str, ...], first_label: re.Match[str]) -> bool:
    """Return whether the lettered items are the parts or conditions of a problem, and not its choices."""
    stem = _get_preceding_text(first_label, _CONTEXT_LENGTH).strip()
    task_count = sum(
        bool(_TASK.match(choice[:_CONTEXT_LENGTH])) or choice.endswith("?") for choice in choices
    )
    if _get_letter(first_label).isupper():
        return 2 * task_count > len(choices) and not (stem.endswith("?") or _ASKS_FOR_CHOICE.search(stem))
    # Lowercase letters usually label parts, so they need a stem that asks for one of them.
    asks_for_one = _ASKS_FOR_CHOICE.search(stem) or (stem.endswith("?") and len(choices) > 3)
    return bool(task_count or not asks_for_one or _INTRODUCES_CONDITIONS.search(stem))


def _is_example_or_dialogue(question: str, labels: Labels) -> bool:
    """Return whether the list is an answered example or two speakers' lines, before the real question."""
    remainder = question[labels[-1].end() :]
    if len(labels) == 2 and labels[0][0].rstrip("*").endswith(":"):
        return "?" in remainder
    worked_answer = _WORKED_ANSWER.search(remainder)
    return bool(worked_answer and re.search(r"\?|\nQ(?:uestion)?\b", remainder[worked_answer.end() :]))
