"""Reads an answer that a reply states in words, as in "the answer is 4" or "option B is correct"."""

import re
from collections import deque

from thoughtbeam.answers.choice_matching import SPECIES_NAME
from thoughtbeam.answers.normalization import MAX_ANSWER_LENGTH
from thoughtbeam.answers.prose import find_values, get_result, remove_emphasis, split_sentences

REFUSAL = re.compile(
    r"""\(?(?:i(?:\ am|'m)?\ |it(?:\ is|'s)\ |still\ )?
    (?: (?: not\ (?:sure|known|clear|certain|available|provided|given) | no\ (?:idea|answer)
          | unknown | unclear | unsure | uncertain | undetermined | unavailable | n/a | tbd | sorry )
        (?=$|[^\w ]|\ (?:from|because|without|with|to|in|given|at|as|based|due|if|what|which|how|about|but)\b)
      | unable\ to | impossible\ to\ (?:say|tell|determine|know)
      | (?:not\ enough|insufficient|need\ more)\ (?:info|data|context)
      | (?:can\ ?not|can't|could\ not|couldn't|do\ not|don't)
        \ (?:be\ )?(?:know|tell|say|determine|answer|solve)
      | your\ answer | (?:final\ )?answer(?:\ here)?$ )
    | [?.]+$ | \\ldots$ | 不知道 | 无法确定""",
    re.IGNORECASE | re.VERBOSE,
)
"""Matches the start of a refusal or a placeholder, which must not vote."""

_STATEMENT = re.compile(
    r"""\b(?:answers?|my\ choice
          | (?:correct|right|best|final)\ (?:option|choice|letter|response|statement|one)s?)\b
        [*_"]{0,2} (?:\ (?:to|for)\ [^\n.:]{1,40}?|\ here)?
        (?:\ (?:is|are|(?:would|should|must|will)\ be)\b | \ ?[:=\uff1a]
          | \ [-\u2013\u2014]\ | [*_]{0,2}\n | \ (?=\([A-J]\)))
    | \bans: | (?:答案|选项)(?:应该?)?(?:[是为选]|(?=[:\uff1a])) | (?:故|所以|因此|^)选(?=\ ?[A-J])
    | \b(?:respuesta(?:\ correcta)?\ es|réponse\ est|antwort\ (?:ist|lautet))\b | (?:ответ|정답|答え)[:は은]
    | ^\#{4}(?=\ *-?\$?\d[\d,./]*+(?<!\.)\ *$|\ *\S{1,20}\s*\Z)""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_FILLER = re.compile(
    r"(?i)(?:\n *- |[\s:\"'`>\u2248~]|(?:therefore|thus|then|clearly|simply|indeed|just|exactly|approximately"
    r"|about|roughly|equal to|probably|(?:most )?likely|definitely|actually|well,)(?![a-z]),?)*+"
)
_LETTER = r"(?:\([A-Za-j]\)|\[[A-J]\]|[A-Z](?![a-zA-Z\d_]|'[a-z])\)?|(?<=ion |ice )[a-j]\b)"
_LETTER_LIST = re.compile(
    rf"(?:(?i:options?|choices?|letter) )?({_LETTER}(?:(?:, ?(?:and |or )?| and | or | & ){_LETTER})*)"
    r"(?=$|[.:,;!\"'\u4e00-\u9fff]|(?<=[)\]]) | [-\u2013\u2014(]"
    r"| (?:because|since|as|is(?! not| wrong| incorrect| false)"
    r"|are|which|given|based|due|for|with|here|only|and|but)\b)"
)
_CHOICE_VERDICT = re.compile(
    r"(?:(?i:option|choice|answer) \(?|\(|\b(?i:so|thus|hence|therefore|only) |(?<![\w)] )(?<!\w))"
    r"([A-J])\)? is "
    r"(?:the )?(?:correct|right(?![- ]\w*angle)|best|answer|most (?:appropriate|accurate|likely))\b"
    r"|\b(?i:choose|select|pick|go with|it is|it's|that is|which is|corresponds to|matches|so|thus|hence),? "
    r"(?:(?i:option|choice|answer) )?\(?([A-J])\)?[.!]?$"
)
# Words that change the meaning of the value after them, and of the value before them.
_MODIFIER = re.compile(
    r"(?:at (?:least|most)|(?:less|more|greater|fewer) than|between|(?:the )?(?:square|cube) root of|up to"
    r"|January|February|March|April|May|June|July|August|September|October|November|December) "
)
_CONTINUATION = re.compile(
    r" (?:(?:to|in|out of|over|to the power of) \d+|or (?:more|less|fewer)|ago)(?=[.!]?$)"
)
_PHRASE = re.compile(
    r"(?!(?i:as follows|below|above|correct|right|first|let|to|we|here|this|that|\w is)\b)"
    r"([^\W\d_]+(?:[ '-][^\W\d_]+){0,2}?)"
    r"(?:[\"}]*[.!]?$|(?P<reason>(?:,? (?:because|since)|, (?:as|which|who))\b)|,)"
)
_RETRACTION = re.compile(
    r"(?i)\b(?:wait|oops|actually,|correction:|made a mistake|(?:that|this) (?:is|was) (?:wrong|incorrect))"
)
_NEGATION = re.compile(r"[\s*:]{0,8}(?:not(?! sure| known| clear| certain| given)|no longer|neither)\b")
_NUMBERED_LIST = re.compile(r"[ *:]{0,8}\n\s{0,8}1[.)] +\S|[\s*:]{0,8}1[.)] [^\n]{1,300}\n\s{0,8}2[.)] ")
_MAX_STATEMENT_COUNT = 8


def find_stated_answer(text: str, has_choices: bool) -> str | None:
    """Return the answer of the last statement such as "the answer is", "Answer:" or `####` that gives one.

    With `has_choices`, a letter is returned with the text that follows it, to be checked against them.
    """
    for statement in reversed(deque(_STATEMENT.finditer(text), _MAX_STATEMENT_COUNT)):
        remainder = text[statement.end() :]
        if _NEGATION.match(remainder):
            return None
        is_heading = statement[0] == "####" and _is_numbered_heading(text[: statement.start()], remainder)
        if not is_heading and (answer := _read_statement(remainder, has_choices)):
            return None if _RETRACTION.search(remainder, len(answer)) else answer
    return None


def find_stated_phrases(text: str) -> list[str]:
    """Return the phrases that may be a choice's text: the last statement's, or else the last sentence's."""
    if statements := deque(_STATEMENT.finditer(text), 1):
        sentence = _get_first_sentence(text[statements[0].end() :])
        return [sentence, re.split(r",? (?:because|since|as|which)\b", sentence)[0]]
    sentence = "".join(split_sentences(remove_emphasis(text[-MAX_ANSWER_LENGTH:]))[-1:])
    *subjects, predicate = re.split(r"\b(?:is|are|be|was|it's) ", sentence)
    is_negated = re.search(r"(?i)\b(?:not|wrong|incorrect|if|whether)\b|n't", "".join(subjects))
    return [sentence] if is_negated else [sentence, predicate]


def find_stated_letter(text: str) -> str | None:
    """Return the choice that the last two sentences name without "the answer is", as in "B is correct"."""
    for sentence in reversed(split_sentences(remove_emphasis(text[-2 * MAX_ANSWER_LENGTH :]))[-2:]):
        if verdict := _CHOICE_VERDICT.search(sentence):
            return verdict[1] or verdict[2]
        if letter := re.fullmatch(r"(?:(?i:option|choice) )?(?:\(([A-Ja-j])\)|([A-J])\)?)\.?", sentence):
            return letter[1] or letter[2]
    return None


def _get_first_sentence(remainder: str) -> str:
    window = remove_emphasis(remainder[: 2 * MAX_ANSWER_LENGTH])
    return "".join(split_sentences(_FILLER.sub("", window, count=1))[:1])


def _read_statement(remainder: str, has_choices: bool) -> str | None:
    """Return the answer at the start of `remainder`, which is the text after "the answer is"."""
    sentence = _get_first_sentence(remainder)
    if len(sentence) > MAX_ANSWER_LENGTH or _NUMBERED_LIST.match(remainder):
        return None
    if REFUSAL.match(sentence) or SPECIES_NAME.fullmatch(sentence):
        return sentence
    if letters := _LETTER_LIST.match(sentence):
        if not has_choices or len(letter := letters[1].strip("()[]")) > 1:
            return letters[1]
        text = sentence[letters.end() :].lstrip(".:,-\u2013\u2014 ").removesuffix(".")
        return f"({letter}) " + re.sub(r"^\((.*)\)$|,? (?:because|since|which)\b.*", r"\1", text)
    phrase = _PHRASE.match(sentence)
    if phrase and (phrase["reason"] or phrase[1].lower() in ("yes", "no", "true", "false")):
        return phrase[1]
    # Long text after the sentence may be the working, which the sentence then only introduces.
    is_final = len(remainder) <= MAX_ANSWER_LENGTH
    if (value := _read_value(sentence, is_final)) or not phrase:
        return value
    is_only_sentence = is_final and len(split_sentences(remainder)) == 1
    is_name = all(word.istitle() for word in phrase[1].split()[1:]) and not phrase[0].endswith(",")
    return phrase[1] if is_only_sentence or is_name else None


def _read_value(sentence: str, is_final: bool) -> str | None:
    """Return the value that starts `sentence` or, if the reply ends soon after it, its last value."""
    if not (spans := find_values(sentence)):
        return None
    modifier = _MODIFIER.match(sentence)
    if modifier and modifier.end() == spans[0].start:
        return sentence[: spans[0].end]
    if spans[0].start or any("=" in sentence[slice(*span)] for span in spans[1:]):
        return get_result(sentence[slice(*spans[-1])], keeps_equation=False) if is_final else None
    if _CONTINUATION.match(sentence, spans[0].end):
        return sentence
    return get_result(sentence[: spans[0].end], keeps_equation=True) if is_final or len(spans) == 1 else None


def _is_numbered_heading(before: str, after: str) -> bool:
    """Return whether `#### N` is a Markdown heading between `before` and `after`, and not an answer."""
    number, _, body = after.strip().partition("\n")
    if not body or not re.fullmatch(r"[1-9] *", number):
        return False
    follows_heading = f"#### {int(number) - 1}\n" in before
    return not before.strip() or follows_heading or (int(number) == 1 and "1" not in before)
