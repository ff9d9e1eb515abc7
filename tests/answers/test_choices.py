from string import ascii_uppercase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thoughtbeam.answers import extract, find_choices

NUMBERS = ("9", "15", r"$2\sqrt{2}$", "1/2")
WORDS = ("Paris", "the cell wall", "E. coli", "Cannot be determined", "None of the above")
UNITS = ("3 hours", "3 minutes", "5 days")


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Pick.\n\n(A) 9\n(B) 15\n\nGive the letter of the right choice.", ("9", "15")),
        ("Pick.\nA. red\nB. dark blue\nC. green\nAnswer:", ("red", "dark blue", "green")),
        ("Pick.\r\n  A) $5\r\n  B) $6\r\n", ("$5", "$6")),
        ("Pick.\nA: yes\nB: no", ("yes", "no")),
        ("Pick.\n- **A.** yes\n- **B.** no", ("yes", "no")),
        ("Pick.\n[A] yes\n[B] no", ("yes", "no")),
        ("Pick. (A) 1 (B) 2 (C) 3", ("1", "2", "3")),
        ("Pick: A. one B. two C. three", ("one", "two", "three")),
        ("Pick. A)21 B)22 C)23", ("21", "22", "23")),
        ("\\[z = c.\\](A) Line\n(B) Cone\n\nEnter the letter.", ("Line", "Cone")),
        (r"Pick. $\textbf{(A)}\ 4\qquad\textbf{(B) }\frac12\qquad \textbf{(C)}~6$", ("4", r"\frac12", "6")),
        (r"Pick. $\mathrm{(A) \ } 4 \quad \mathrm{(B) \ } 5$ $\mathrm{(C) \ } 6$", ("4", "5", "6")),
        ("Which is prime?\n(a) 4\n(b) 5\n(c) 6", ("4", "5", "6")),
        ("Pick.\n(A) x\n(B) y\n(C) Both (A) and (B)\n(D) z", ("x", "y", "Both (A) and (B)", "z")),
        ("Pick.\n(A) x\n(B) not (C)\n(C) y", ("x", "not (C)", "y")),
        ("Pick.\n(A) two\nlines\n(B) one", ("two\nlines", "one")),
        ("Q1\nA. 1\nB. 2\nC. 3\nAnswer: B\n\nQ2\nA. 4\nB. 5", ("4", "5")),
        (
            "What comes next?\n(A) Give oxygen now\n(B) Give fluids now",
            ("Give oxygen now", "Give fluids now"),
        ),
        ("Pick.\n(A) a,\n(B) or\n(C) and", ("a,", "or", "and")),
        ("Pick.\n(A) 1\n(B) 2\n(C) 3\nReply with (A), (B) or (C).", ("1", "2", "3")),
        ("Pick.\n- (A) 1\n- (B) 2", ("1", "2")),
        ("Pick.\n(A) 1    (B) 2\n(C) 3    (D) 4", ("1", "2", "3", "4")),
        ("Q: Pick.\nA. 1\nB. 2\nAnswer: B\n\nQ: What is 1 + 0?", ()),
        ("Let f(x) = x. (a) find f(2) (b) show that f is odd (c) sketch f", ()),
        ("Let f(x) = x.\n(a) Find f(2).\n(b) Show that f is odd.", ()),
        ("Let f(x) = x.\n(A) Find f(2).\n(B) Show that f is odd.", ()),
        ("A ball falls.\nA. How far does it fall?\nB. How fast is it?", ()),
        ("Evaluate:\n(a) 2+2\n(b) 3+3\n(c) 4+4", ()),
        ("How many n are such that\n(a) n is odd\n(b) n < 9", ()),
        ("Find P(A) + P(B) + P(C).", ()),
        ("Towns (A), (B) and (C) lie on a line.", ()),
        ("She starts at A. She walks to B. Then she goes to C. How far?", ()),
        ("A: Hello.\nB: Hi.\nA: How old am I?\nB: Guess.\nHow old is A?", ()),
        ("(A) only one", ()),
        ("", ()),
    ],
)
def test_find_choices(question, expected):
    assert find_choices(question) == expected


@given(
    st.lists(st.text("abxy019+-/$ ", max_size=9).map("1{}0".format), min_size=2, max_size=10),
    st.sampled_from(["({}) {}", "{}. {}", "{}) {}"]),
)
def test_listed_choices_round_trip(choices, template):
    lines = map(template.format, ascii_uppercase, choices)
    assert find_choices("\n".join(["Which is it?", "", *lines, "", "Give the letter."])) == tuple(choices)


@pytest.mark.timeout(30)  # Quadratic time would take minutes.
@pytest.mark.parametrize("fragment", ["(A) ", "(A) x\n(B) y\n", " ", "\n", "\\textbf{", "\\quad", "*", "$"])
def test_find_choices_is_linear(fragment):
    filler = fragment * (100_000 // len(fragment))
    assert len(find_choices(f"{filler}\n(A) x{filler}x\n(B) y{filler}y")) in (0, 2)


@pytest.mark.parametrize(
    ("text", "choices", "expected"),
    [
        (r"\boxed{B}", NUMBERS, "B"),
        (r"\boxed{b}", NUMBERS, "B"),
        (r"\boxed{15}", NUMBERS, "B"),
        (r"\boxed{\sqrt{8}}", NUMBERS, "C"),
        (r"\boxed{0.5}", NUMBERS, "D"),
        (r"\boxed{\text{(B) } 15}", NUMBERS, "B"),
        (r"\boxed{15 \text{ (B)}}", NUMBERS, "B"),
        ("The answer is 15.", NUMBERS, "B"),
        ("The answer is 15 (option B).", NUMBERS, "B"),
        ("The answer is B. 15", NUMBERS, "B"),
        ("The answer is B, 15.", NUMBERS, "B"),
        ("The answer is B since 9 is too small.", NUMBERS, "B"),
        ("Answer: b", NUMBERS, "B"),
        ("(B) 15", NUMBERS, "B"),
        ("So 3 * 5 = 15.", NUMBERS, "B"),
        (r"It is \boxed{15}. The answer is (B).", NUMBERS, "B"),
        (r"It is \boxed{14.9}, so the answer is (B).", NUMBERS, "B"),
        ("Answer: C and A", NUMBERS, "A,C"),
        ("The answer is paris.", WORDS, "A"),
        ("The answer is the cell wall, because plants have one.", WORDS, "B"),
        ("Plants are rigid. The structure is the **cell wall**.", WORDS, "B"),
        (r"\boxed{\text{E. coli}}", WORDS, "C"),
        ("The answer is E. coli.", WORDS, "C"),
        ("Answer: Cannot be determined", WORDS, "D"),
        ("Answer: none of the above", WORDS, "E"),
        ("The answer is B. the wall around a cell", WORDS, "B"),
        (r"\boxed{3\text{ min}}", UNITS, "B"),
        (r"\boxed{5}", UNITS, "C"),
        (r"\boxed{N}", ("C", "N", "O"), "B"),
        (r"\boxed{(C)}", ("C", "N", "O"), "C"),
        (r"\boxed{(B) AB}", ("B", "AB", "O"), "B"),
        ("Answer: A is wrong, so C is correct.", NUMBERS, "C"),
        (r"\boxed{2, 1, 3}", ("1, 2, 3", "2, 1, 3"), "B"),
        (r"\boxed{Co}", ("CO", "Co"), "B"),
        # A contradiction, or a letter that is not offered, abstains.
        (r"\boxed{\text{(A) } 15}", NUMBERS, None),
        (r"\boxed{15 \text{ (A)}}", NUMBERS, None),
        ("The answer is (A) 15.", NUMBERS, None),
        ("The answer is A (15).", NUMBERS, None),
        ("The answer is 15 (option A).", NUMBERS, None),
        (r"It is \boxed{15}. The answer is (A).", NUMBERS, None),
        ("The answer is B. Paris", WORDS, None),
        (r"\boxed{F}", NUMBERS, None),
        ("The answer is A or B.", NUMBERS, None),
        ("The answer is not Paris.", WORDS, None),
        ("So 15 is wrong.", NUMBERS, None),
        ("The answer is not 15.", NUMBERS, None),
        ("The capital is not Paris.", WORDS, None),
        # An answer that matches no choice, or several, is not turned into a letter.
        (r"\boxed{16}", NUMBERS, "16"),
        (r"\boxed{3}", UNITS, "3"),
        (r"\boxed{5\text{ weeks}}", UNITS, "5 weeks"),
        (r"\boxed{3, 2, 1}", ("1, 2, 3", "none"), "3,2,1"),
        (r"\boxed{e}", ("1", "2", "3", "$e$", "5"), "D"),
    ],
)
def test_reply_is_read_against_choices(text, choices, expected):
    assert extract(text, choices) == expected
