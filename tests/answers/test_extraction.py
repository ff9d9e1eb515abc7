import pytest
from hypothesis import given
from hypothesis import strategies as st

from thoughtbeam.answers import extract, same

EXACT_CASES = [
    (r"Hence $\boxed{\dfrac{1}{\sqrt{2}}}$.", r"\frac{1}{\sqrt{2}}"),
    (r"\boxed{3}, or rather \boxed{007}", "7"),
    (r"\boxed{3}, or rather \boxed{\frac{1}{2}", None),
    ("Put it in \\boxed{}.\nThe shop has 68 pencils.\n\n\\boxed{}", "68"),
    (r"The answer is $\boxed{}$", None),
    ("There are 68 pencils.\nFinal answer: \\boxed{ }", "68"),
    (r"\boxed{\boxed{}}", None),
    (r"\boxed{\text{Final answer: } 59}", "59"),
    (r"\boxed{\$1,\!200.50}", "1200.5"),
    (r"\boxed{12 \text{ cm}^2}", "12 cm^2"),
    (r"\boxed{3 \text{ million}}", "3 million"),
    (r"\boxed{n = 4}", "4"),
    (r"\boxed{y = 2x + 1}", "y=2x+1"),
    (r"\boxed{100, 200}", "100, 200"),
    (r"\boxed{\textbf{(B)}}", "B"),
    (r"\boxed 8", "8"),
    ("The answer is 12 apples after 3 days.", "12"),
    ("The answer is 3 * 4 = 12.", "12"),
    (r"So the answer is $\frac{3}{4}$.", r"\frac{3}{4}"),
    ("**Answer:** (c)", "c"),
    ("The answer is A.", "A"),
    ("The answer is a little over budget, sadly for all of us", None),
    ("The answer is yes.", "yes"),
    ("The answer is not 5. It is 6.", "6"),
    ("Final answer: The shop has 50 pencils.", "50"),
    ("#### 2\nAdd them up, which gives 14 in all.\nSo there are 14.", "14"),
    ("So 20 - 5 = 15", "15"),
    ("She has **15** left after 3 days.", "15"),
    ("They cost $5 and $7, so $12 in all.\n\nI hope this helps!", "12"),
    ("It falls to -3.5 degrees.", "-3.5"),
    ("They meet at 3:45.", "3:45"),
    ("Each gets 3/4 of a pie.", "3/4"),
    ("Let me see.\n\nC", "C"),
    ("```python\nprint(1)\n```", None),
    ("Roses are red.", None),
    ("", None),
    ("<think>It is \\boxed{4}.</think>It is 5.", "5"),
    ("<think>It is \\boxed{4}.</think>", "4"),
    ("<think>It may be 4.</think>I cannot tell.", None),
    ("<think>The answer is \\boxed{4}, but", None),
    (r"\boxed{45^\circ}", "45"),
    (r"\boxed{12.5\%}", "12.5"),
    (r"\boxed{17+26=43}", "43"),
    (r"\boxed{3\text{ hours}}", "3 hours"),
    (r"\boxed{x = 2}", "x=2"),
    (r"\boxed{\text{(D)}\; 14}", "D"),
    (r"\boxed{\text{no solution}}", "no solution"),
    (r"\boxed{\begin{pmatrix} 1 \\ 2 \end{pmatrix}}", r"\begin{pmatrix}1\\2\end{pmatrix}"),
    (r"It took \boxed{204} minutes.", "204"),
]
FILLER = "Every step follows from the previous one, without rounding. " * 8
# Each case is a reply and any spelling of its answer.
CASES_BY_KIND = {
    "tags": [
        ("<think>2</think>\n<answer>\n 41 \n</answer>", "41"),
        ("<answer>Lisbon</answer> in 3 steps", "Lisbon"),
        (r"<answer>\boxed{\frac{2}{7}}</answer>", "2/7"),
        (r"<answer>$\frac{2}{7}$</answer>", "2/7"),
        ("<answer>The answer is 19, after 2 tries.</answer>", "19"),
        ("<answer>She has 19 marbles left.</answer>", "19"),
        ("<ANSWER>(D)</ANSWER>", "D"),
        ("<answer>4</answer> No: <answer>6</answer>", "6"),
        ("<final_answer>2y-1</final_answer>", "2y-1"),
        ("It is <|begin_of_box|>5, 6<|end_of_box|>.", "5,6"),
        ("<answer>77", "77"),
        ("I will use <answer></answer> tags.", None),
    ],
    "inequalities": [
        ("So we need $k >= 4$.", r"k\geq4"),
        ("The answer is x != 2.", r"x\neq2"),
        ("The answer is -1 < y <= 5.", r"-1<y\le5"),
        ("Hence n \u2265 12.", r"n\ge12"),
        ("The answer is x < 1 or x > 3.", r"x>3 \text{ or } x<1"),
    ],
    "choice phrasing": [
        ("The best option is D.", "D"),
        ("The right choice would be **(A)**.", "A"),
        ("Correct option: E", "E"),
        ("Option B is correct.", "B"),
        ("After 3 checks, (D) is the correct answer.", "D"),
        ("I would choose C.", "C"),
        ("The answer is option D, as 9 is odd.", "D"),
        ("The answer is A because 2 is even.", "A"),
        ("The answer is **B) 14**", "B"),
        ("The answer is $C$.", "C"),
        (r"The answer is \(\text{D}\).", "D"),
        ("Answer: [B]", "B"),
        ("Answer - B", "B"),
        ("The correct one is (D), not (A).", "D"),
        ("The answer is option b", "B"),
        ('{"reasoning": "it is 3", "answer": "C"}', "C"),
        ("\u6b63\u786e\u7b54\u6848\u662f\uff08B\uff09", "B"),
        ("The answer is Paris, which has 2 airports.", "Paris"),
        ("The answer is no, since 3 > 2.", "no"),
        ("\u7b54\u6848\uff1aD", "D"),
        ("\u6545\u9009A\u3002", "A"),
        ("\u7b54\u6848\u4e3a 18\u3002", "18"),
        ("Answer: A triangle has 3 sides.", "3"),
        ("The answer is E. coli.", "E. coli"),
    ],
    "text after the answer": [
        ("5+8=13\n#### 13\nThat took 2 steps.", "13"),
        ("Half of 8 is 4.\n#### 4\n\nQuestion 2: Tom has 9 pens.", "4"),
        ("#### 1,200\nDone in 2 steps.", "1200"),
        (f"The answer is 7/8.\n\n{FILLER} There were 3 cases.", "7/8"),
        (f"**Answer: D**\n\n{FILLER} It has 3 parts.", "D"),
        (f"Final answer: $2x+1$. {FILLER} It has 2 terms.", "2x+1"),
        (f"The answer is yes. {FILLER} It has 2 terms.", "yes"),
        (f"Answer:\n1. Add 4 and 5. {FILLER} So the sum is 9.", "9"),
        (f"Answer: She buys 3 bags of 4. {FILLER} So she has 12 in all.", "12"),
        (f"The answer is 8. Wait, that is wrong. {FILLER} So it is 9.", "9"),
        ("The answer is 5. No, the answer is not 5. It is 6.", "6"),
        (f"Answer: Janet sells eggs. {FILLER} So she makes $18.", "18"),
        (f"Answer: Okay, start small. {FILLER} So she makes $18.", "18"),
        ("The answer is 1. The other 2 cases fail.", "1"),
        ("The answer is 8. This answer is correct.", "8"),
        ("The answer is 12. I actually checked it twice.", "12"),
        (r"We get \boxed{14}, which is option (B).", "B"),
        ("$\\boxed{3/4}$\n\n**Answer: D**", "D"),
        (r"\boxed{14}. The answer is a multiple of 7.", "14"),
        (r"\boxed{14}. This is the area of region A.", "14"),
    ],
    "plain formulas": [
        (r"Thus $ 2\pi + 1 $ is the perimeter.", r"2\pi+1"),
        ("The answer is $ x^2 - 1 $.", "x^2-1"),
        ("The answer is 2\u221a3/3.", r"\frac{2\sqrt3}{3}"),
        ("The answer is \u221a2 + 1.", r"1+\sqrt2"),
        ("The answer is 5 sqrt(2).", r"5\sqrt2"),
        ("The answer is 3pi/4.", r"\frac{3\pi}{4}"),
        ("The answer is 2^10.", "1024"),
        ("The answer is 2**10.", "1024"),
        ("The answer is 6.02 \u00d7 10\u00b2\u00b3.", "6.02e23"),
        ("Answer: 1.6E-19 C", "1.6e-19"),
        ("Answer: 7 * 10^(-3)", "0.007"),
        ("The answer is 3 + 4i.", "3+4i"),
        ("The answer is 2x + 5.", "5+2x"),
        ("The answer is x^2 - 4x.", "x(x-4)"),
        ("The answer is n(n+1)/2.", r"\frac{n^2+n}{2}"),
        ("The answer is (2, -3).", "(2,-3)"),
        ("The answer is [0, 1).", "[0,1)"),
        ("The answer is {1, 4}.", r"\{4,1\}"),
        ("The answer is 2:3:7.", "2:3:7"),
        ("The answer is 2\u00bd.", "2.5"),
        ("The answer is 1 234 567.", "1234567"),
        ("The answer is \u00b15.", "5,-5"),
        ("The answer is -\u221e.", r"-\infty"),
        ("The answer is 1011_2.", "1011_{2}"),
        ("The answer is ln 2.", r"\ln2"),
        ("The answer is e^2.", "e^2"),
        ("The answer is 2.5 million.", "2500000"),
        ("The answer is 42!", "42"),
        ("The answer is 5! = 120.", "120"),
        ("The answer is negative 5.", "-5"),
        ("Answer:\n- 5", "5"),
        ("The answer is 1/2 or 0.5.", "0.5"),
        (r"The answer is \left( 3, \frac{\pi}{2} \right).", r"(3,\pi/2)"),
        ("The answer is 12 - the rest are red.", "12"),
        ("The answer is 15 (3 x 5).", "15"),
        ("The answer is y = 3x - 2.", "y=3x-2"),
        (r"The answer is \frac{3}{4}.", "0.75"),
        (r"The answer is 2\sqrt{5} because 20 is 4 times 5.", r"\sqrt{20}"),
        ("The answer is\n$$\n\\frac{1}{8}\n$$", "1/8"),
        ("So the area is 9\u03c0 square units.", r"9\pi"),
    ],
    "lists": [
        ("The answer is -2 or 6.", "6,-2"),
        ("The answers are 2, 3, and 5.", "2,3,5"),
        ("Answer: $1$ and $\\frac{1}{2}$", "1,0.5"),
        ("Answer: B and D", "B,D"),
        ("Answer: (A), (C), (D)", "A,C,D"),
        ("The answer is x = 2, y = 7.", "y=7, x=2"),
        ("So x = 1 or x = 4.", "1,4"),
        ("The answer is 12, 3 more than before.", "12"),
        ("The answer is 5 and 3 is wrong.", "5"),
        (r"\boxed{1}, \boxed{2}, and \boxed{5}", "1,2,5"),
        (r"So $x=\boxed{2}$ and $y=\boxed{7}$.", "x=2,y=7"),
        ("\\[\\boxed{4}\\]\nand\n\\[\\boxed{9}\\]", "4,9"),
        (r"\[\boxed{4} \quad \text{or} \quad \boxed{9}\]", "4,9"),
        (r"The minimum is \boxed{1} and the maximum is \boxed{6}.", "1,6"),
        (r"\boxed{0.5} or \boxed{\frac12}", "0.5"),
        (r"One side is \boxed{3}, so the area is \boxed{9}.", "9"),
        ("It is \\boxed{3}.\n\n**Final Answer**\n\\boxed{4}", "4"),
        (r"The value is \boxed{12}, \boxed{B}.", "B"),
    ],
    "think tags": [
        (r"<think>a</think>Models write <think> and </think>. \boxed{2}", "2"),
        (r"<think>a</think>\boxed{8}, counting the </think> tag.", "8"),
        (r"The tag <think> has \boxed{7} characters.", "7"),
        ("<think>a</think>\n<think>\nIt is \\boxed{3}", None),
        ("<think>a</think><think>\\boxed{3}</think>It is 4.", "4"),
        (r"\boxed{3}?</think>It is 4.", "4"),
    ],
    "refusals": [
        ("Answer: I don't know", None),
        ("The answer is unclear, though 3 is possible.", None),
        ("Final answer: N/A", None),
        ("Answer: Cannot be determined from the 2 facts.", None),
        (r"\boxed{\text{Unable to determine}}", None),
        (r"\boxed{?}", None),
        (r"\boxed{answer}", None),
        ("<answer>unsure</answer>", None),
        ("The answer is not given.", None),
        ("I cannot solve this with only 2 equations.", None),
        ("The answer is undefined.", "undefined"),
    ],
    "stray numbers": [
        ("```js\nlet n = 5;\n```\nIt loops 5 times.", None),
        ("```python\nanswer = 0\n```\nIt returns -1 on failure.", None),
        ("```c\nint x = 3;", None),
        ("def f(n):\n    answer = 1\n    return n + 1", None),
        ("```python\nprint(6 * 7)\n```\nThe output is 42.", "42"),
        ("```python\nprint(6 * 7)\n```\nThe answer is 42.", "42"),
        ("The answer is:\n```\n42\n```", "42"),
        ("Binary search takes $O(\\log n)$ time.", None),
        ("The treaty was signed in 1648.", None),
        ("It needs Python 3.11 or later.", None),
        ("Upgrade to 2.4.1 first.", None),
        ("The crew of Apollo 11 came home.", None),
        ("Water is H2O.", None),
        ("The function returns 0.", None),
        ("Use `range(10)` to loop.", None),
        ("He was born on 4 July 1776.", None),
        ("She finished 3rd.", None),
        ("See https://example.com/page/12", None),
        ("Would you like 2 more examples?", None),
        ("Tips:\n1. Sleep well.\n2. Drink water.", None),
        (f"{FILLER} The poet lived there for 30 years with her sister.", None),
        ("2 + 2 = 4, so she has 4 cats. Let me know if you want 1 more example.", "4"),
    ],
}


@pytest.mark.parametrize(("text", "expected"), EXACT_CASES)
def test_extract_returns_normalized_answer(text, expected):
    assert extract(text) == expected


@pytest.mark.parametrize("kind", CASES_BY_KIND)
def test_extract_finds_whole_answer(kind):
    results = [(text, extract(text), expected) for text, expected in CASES_BY_KIND[kind]]
    failures = [
        (text, answer)
        for text, answer, expected in results
        if not (same(answer, expected) if answer and expected else answer == expected)
    ]
    assert failures == []


@pytest.mark.parametrize(
    "template", ["\\boxed{{{}}}", "The answer is {}.", "So it is {}.", "<answer>{}</answer>"]
)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("3 hours", "3 minutes"),
        ("5 m", "5 km"),
        ("60 km/h", "60 miles per hour"),
        ("20\u00b0C", "20\u00b0F"),
        ("40\u00b0 N", "40\u00b0 S"),
        ("4 a.m.", "4 p.m."),
        ("3 tenths", "3"),
        ("2 hours 30 minutes", "2 hours 45 minutes"),
        ("4abc", "4"),
        ("x = 2, y = 7", "x = 7, y = 2"),
    ],
)
def test_extract_keeps_different_answers_apart(template, first, second):
    assert not same(extract(template.format(first)), extract(template.format(second)))


@pytest.mark.parametrize("phrase", ["at least 5", "5 or more", "5 out of 8", "5 to 7", "March 5", "- 5"])
def test_stated_answer_keeps_words_that_modify_its_value(phrase):
    assert not same(extract(f"The answer is {phrase}."), "5")


FRAGMENTS = [
    *"{}$\\ \n.,-=(*)0123xAB\u2212\u221a",
    *("\\boxed{", "\\text{", "\\frac", "The answer is ", "<think>", "</think>", "<answer>", " and ", " cm"),
]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join) | st.text(),
    st.sampled_from([(), ("1", "x", "2 cm")]),
)
def test_any_text_gives_none_or_nonblank_answer(text, choices):
    answer = extract(text, choices)
    assert answer is None or answer.strip()


@given(
    st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}", "{}.00", "n = {}", "{} dollars", "**{}**"])
)
def test_number_is_extracted_from_any_format(number, template):
    assert extract(f"The answer is {template.format(number)}.") == str(number)


@pytest.mark.timeout(60)  # Quadratic time would take hours.
@pytest.mark.parametrize(
    "fragment",
    [
        *(
            "{",
            "\\boxed{",
            "\\boxed{ }",
            "$",
            "answer is ",
            "answer to ",
            " ",
            "\n",
            "####",
            "<think>",
            "\\(",
        ),
        *("<think></think>", "<answer>", "```\n", "(", "*"),
    ],
)
def test_long_repetitive_text_has_no_answer(fragment):
    assert extract(fragment * (500_000 // len(fragment))) is None
