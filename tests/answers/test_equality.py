import asyncio
import operator
import signal
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thoughtbeam.answers import extract, same, sympy_pool
from thoughtbeam.answers.equality import compute_key, try_compute_key
from thoughtbeam.search.signals import compute_answer_key

# Each list has the spellings of one answer. No two lists have the same answer.
GROUPS = [
    ["0.5", ".50", "1/2", r"\frac12", r"\dfrac{2}{4}", r"\sqrt{0.25}", "2^{-1}", r"\sin(\frac{\pi}{6})"],
    ["50", "050", r"5 \times 10", r"50\text{ cm}", "x=50"],
    ["-0.5", r"-\frac{1}{2}", r"\frac{-1}{2}", "\u22121/2"],
    ["2.5", r"2\frac{1}{2}", "2 1/2"],
    ["-2.5", r"-2\frac{1}{2}"],
    ["1", r"(\sqrt{2}-1)(\sqrt{2}+1)"],
    ["0.3", "0.1+0.2"],
    [r"\frac{1}{3}"],
    ["0.333333333333333333333"],
    [r"3\sqrt{3}", r"\sqrt{27}", r"\frac{9}{\sqrt3}"],
    ["5.196152422706632"],
    [r"1+\sqrt{2}", r"\sqrt{3+2\sqrt{2}}"],
    [r"\frac{\pi}{2}", r"0.5\pi", "\u03c0/2"],
    ["3^{-90}"],
    ["3^{-91}"],
    ["0", "-0.0"],
    ["2^{300}", r"4^{150}"],
    ["2^{300}+1"],
    [r"10^{99}+\sqrt{2}"],
    [r"10^{99}+\sqrt{3}"],
    ["120", "5!", r"\binom{10}{3}"],
    ["(x+1)^2", "x^2+2x+1"],
    ["(y+1)^2"],
    ["y=2x+1", "1+2x=y", "2x+1", r"y = 1 + 2 \cdot x"],
    ["3,7", "7, 3", r"\{7,3\}", r"3 \text{ and } 7", r"x=3, x=7"],
    ["3,3,7"],
    ["(3,7)", r"\left(3, \frac{14}{2}\right)"],
    ["(7,3)"],
    ["[3,7)"],
    [r"(0,1)\cup(2,\infty)", r"(2,\infty) \cup (0,1)"],
    [r"\pm 3", "-3, 3"],
    [r"1\pm\sqrt{2}", r"1-\sqrt{2}, 1+\sqrt{2}"],
    ["3"],
    ["3 million", "3,000,000", "3e6"],
    ["1/2x"],
    [r"\frac{x}{2}", "x/2"],
    ["4", r"\log_2 16", r"\sqrt[3]{64}", r"2!^2", "12/2/3*2"],
    [r"\log 16"],
    [r"\ln 16", r"4\ln 2"],
    ["-9", "-3^2"],
    ["3!!"],
    ["720", "(3!)!"],
    ["2 2"],
    ["3i"],
    ["3_{8}"],
    ["3:00"],
    [r"3\text{ p.m.}", "3 PM", "3pm"],
    ["3 am", r"3\text{ AM}"],
    ["100,200", "100200"],
    ["100, 200"],
    ["listen", r"\text{Listen}"],
    ["silent"],
    ["1/0"],
    ["2/0"],
    ["9^{9^{9^{9}}}"],
    ["(10^{9})!"],
    # Numbers
    ["4e2", "4E+2", "400", r"4\times10^2", "4 x 10^2", "4\u00d710\u00b2", r"4.0 \cdot 10^{2}"],
    ["2e4", "20 000", r"20\,000", "20{,}000", "20\u202f000", "20 thousand"],
    ["7e-3", "0.007", r"7\times10^-3"],
    ["7e - 3", r"7\mathrm{e}-3", "-3+7e"],
    [r"0.\overline{27}", "3/11", r"0.\dot{2}\dot{7}", "0.(27)", r"0.272727\ldots"],
    [r"0.1\overline{6}", r"0.1\bar6", "1/6", "\u2159"],
    ["0.27"],
    [r"\frac9{19}", "9/19"],
    ["81", "81st", r"81^{\text{st}}", r"\boxed{\mathbf{81}}"],
    ["1.75", "1\u00be", r"{7 \over 4}", r"7\over4", r"\frac 7 4", r"\tfrac74", r"1\frac34"],
    ["35", r"\binom73", r"{7 \choose 3}", r"\dbinom{7}{4}", r"\mathbf{35}", r"\bm{35}", r"\underline{35}"],
    [r"\frac{22}{7} \approx 3.14", "22/7", r"t=\frac{44}{14}=\frac{22}{7}", r"\frac{22}{7}=3.143"],
    ["3.14", r"\approx 3.14", "~3.14", "about 3.14", r"t \approx 3.14", "3.14 (approximately)"],
    ["214_6", "214_{6}", "(214)_6", "214\u2086"],
    ["214_7"],
    ["214"],
    ["4-6"],
    ["10-12"],
    ["-2"],
    ["2027-03-04"],
    ["2027-04-03"],
    # Formulas
    ["2*pi/3", r"\frac{2\pi}3", "2\u03c0/3", "(2 pi)/3"],
    ["sqrt(7)", "\u221a7", r"\sqrt7", "7**0.5", "7^(1/2)"],
    ["exp(2)", "e^2", r"\mathrm{e}^{2}", "e\u00b2"],
    [r"\lceil k/3 \rceil", r"\left\lceil\frac k3\right\rceil", "\u2308k/3\u2309"],
    [r"\lfloor k/3 \rfloor"],
    ["|x-1|", r"\lvert 1-x \rvert", r"\left|x-1\right|"],
    [r"\sin^2 x", r"(\sin x)^2", "sin(x)^2"],
    [r"\sin 60^\circ", r"\frac{\sqrt3}{2}"],
    [r"\sin 60"],
    ["a_1+a_2", "a_{2}+a_{1}"],
    [r"2\theta", "2\u03b8"],
    ["3I"],
    ["f(2)"],
    ["2f"],
    [r"\infty", r"+\infty", "\u221e", "infinity"],
    [r"\mathbb{R}"],
    ["R"],
    ["r"],
    # Variables and words that are not units
    [r"\frac{1}{2} kx^2", r"\frac{kx^2}{2}"],
    [r"\frac{1}{2} mg"],
    [r"\frac{1}{2} m"],
    ["50 ab", "50ab"],
    ["50 kT"],
    ["50 GM"],
    [r"50\text{M}"],
    ["50 xyz"],
    [r"50\mathbf{u}"],
    [r"50\mathbf{m}"],
    [r"50\hat{k}"],
    [r"50\text{ gain}"],
    [r"50\text{ losses}"],
    ["50 hundredths"],
    ["50 fewer apples"],
    ["50 (maximum)"],
    ["50 or more"],
    ["50 BC"],
    ["50 AD"],
    ["50 pm"],
    ["50 km north"],
    ["50 km south"],
    [r"50^\circ\text{W}"],
    [r"50^\circ\text{E}"],
    [r"50\text{ upwards}"],
    ["50 factorial"],
    ["50 squared"],
    ["Sn"],
    ["SN"],
    ["HF"],
    ["Hf"],
    ["CoO"],
    ["COO"],
    ["NO2"],
    ["N2O"],
    ["yes", "Yes", "YES", r"\text{yes}."],
    # Names, lists and sets
    ["a=1, b=5", "b=5, a=1", r"a=1 \text{ and } b=5", "(a,b)=(1,5)", "(b=5, a=1)", "(1,5)"],
    ["a=5, b=1"],
    ["a=1, c=5"],
    [r"a=1 \text{ or } c=6"],
    ["1, 5", "{5,1}", "1 or 5", "t=1 or t=5", "5; 1", r"t \in \{1,5\}", "t=1, 5"],
    [r"\text{width}=2, \text{height}=9", "height = 9, width = 2"],
    [r"\text{width}=9, \text{height}=2"],
    ["x_1=4, x_2=6"],
    ["x_1=6, x_2=4"],
    [r"\{\{1\},5\}", r"\{5,\{1\}\}"],
    [r"\{\{1,5\}\}"],
    [r"\{\{1,2\},\{3,4\}\}"],
    [r"\{\{1,3\},\{2,4\}\}"],
    [r"\{1,2\},\{3,5\}"],
    [r"\emptyset", r"\{\}", "\u2205", r"\text{empty set}"],
    [r"\{\emptyset\}"],
    ["(1,2),(3,4)", r"\{(3,4),(1,2)\}"],
    ["(1,4),(3,2)"],
    ["x=1, y=2 or x=2, y=1"],
    ["x=1, y=1 or x=2, y=2"],
    ["1,2; 3,4"],
    ["1,3; 2,4"],
    [r"\mathbf{u}\times\mathbf{v}"],
    [r"\mathbf{v}\times\mathbf{u}"],
    ["(c) 5, (d) 7"],
    ["C: 3, D: 5"],
    [r"x+5\%"],
    ["x+5"],
    ["2 hours, 15 minutes"],
    ["15 hours, 2 minutes"],
    ["g(t)=t^3", "t^3"],
    [r"\angle ABC = 70^\circ", "70", "70 degrees", "70\u00b0"],
    ["AB=11", "11", "eleven"],
    ["|x|=11"],
    ["x+y=11", "11=y+x"],
    ["xy=11"],
    ["x=2x+1"],
    # Relations, matrices and choices
    [r"y \ge 2", "y >= 2", "2 \u2264 y", r"y\geqslant\frac42"],
    ["y>2", r"2 \lt y"],
    ["y<2"],
    ["z>2"],
    [r"0<y\le\frac12", r"0.5\ge y>0"],
    [r"0\le y<\frac12"],
    [r"y\ne2", "y != 2", "2\u2260y"],
    [r"y<0 \text{ or } y>2", "y>2 or y<0"],
    [r"y<0 \text{ and } y>2"],
    [
        r"\begin{bmatrix} 1 & 0.5 \\ 3 & 4 \end{bmatrix}",
        r"\begin{pmatrix}1&\frac12\\3&4\\\end{pmatrix}",
        r"\left(\begin{array}{cc}1&1/2\\3&4\end{array}\right)",
    ],
    [r"\begin{pmatrix}1&3\\0.5&4\end{pmatrix}"],
    [r"\begin{vmatrix}1&0.5\\3&4\end{vmatrix}"],
    [r"\begin{pmatrix}1&0.5&3&4\end{pmatrix}"],
    ["C", "(c)", r"\textbf{(C)}\ 17", "C) 17", "Choice C", "option (C)", "C: 17"],
    ["D", "D. Neon"],
    ["C, D", "(C) and (D)"],
]
# Each list has the spellings of one unit.
UNITS = [
    [" cm", r"\text{ cm}", r"\,\mathrm{cm}", " centimetres", "cm", " (cm)"],
    [" cm^2", r"\text{ cm}^2", " cm\u00b2", " square centimeters", r"\text{ sq cm}", r"\ \mathrm{cm^{2}}"],
    [" m", r"\text{m}", " meters", r"\ {\rm m}"],
    [" m/s", r"\,\mathrm{m\,s^{-1}}", r"\text{ m}/\text{s}", " meters per second"],
    [" m/s^2", r"\text{ m/s}^2", r"\,\frac{\text{m}}{\text{s}^2}"],
    [" hours", r"\textnormal{ hr}", " h", " (hours)"],
    [" minutes", r"\mbox{ min}"],
    [" mph", " miles per hour"],
    [r"\text{ mg}", " milligrams"],
    [r"\text{ Mg}"],
    [r"\,\mu\text{m}", " \u00b5m", " micrometers"],
    [r"\,\Omega", " ohms", " \u03a9"],
    [r"\text{ k}\Omega", " k\u03a9"],
    [r"\text{ N}\cdot\text{m}", r"\text{ N m}", " N\u00b7m"],
    [r"\text{ J/(mol K)}", r"\ \mathrm{J\,K^{-1}\,mol^{-1}}"],
    [r"^\circ", "\u00b0", r"\text{ degrees}"],
    [r"^\circ\text{C}", " \u00b0C", " degrees Celsius"],
    [r"^{\circ}F"],
    [" rad", " radians"],
    [r"\%", " percent"],
    [" dollars", " USD"],
    [" cents"],
    [" apples", " (apples)", r"\text{ apples}"],
    [" children"],
]
SLOW_FORMULA = "(a+b+c+d+x+y)^{999}"  # Expanding it would take hours.


def test_spellings_of_one_answer_are_same():
    assert [pair for group in GROUPS for pair in combinations(group, 2) if not same(*pair)] == []


def test_different_answers_are_not_same():
    pairs = ((a, b) for first, second in combinations(GROUPS, 2) for a in first for b in second)
    assert [pair for pair in pairs if same(*pair)] == []


def test_boxing_and_extracting_preserves_answer():
    answers = [
        *(answer for group in GROUPS for answer in group),
        *(f"6{unit}" for row in UNITS for unit in row),
    ]
    assert [answer for answer in answers if not same(extract(rf"\boxed{{{answer}}}"), answer)] == []


def test_each_spelling_of_unit_matches_others_and_bare_value():
    pairs = (pair for spellings in UNITS for pair in combinations(["", *spellings], 2))
    assert [(a, b) for a, b in pairs if not same(f"6{a}", f"6{b}")] == []


@pytest.mark.parametrize(
    "value", [r"2\pi", r"\frac{3}{8}", r"5\sqrt{2}", r"1.5\times10^{3}", "(1,2)", "1, 2"]
)
def test_unit_can_follow_any_value(value):
    assert same(rf"{value}\text{{ m}}^2", value) and same(f"{value} cm", value)
    assert not same(rf"{value}\text{{ m}}", f"{value} cm")


def test_currencies_differ():
    assert same(r"\$5", "5 dollars") and same(r"-\$5.00", "-5") and same("\u20ac5", "5")
    assert not same(r"\$5", "\u20ac5") and not same(r"\$5", "5 cents")


def draw_two(elements):
    return st.lists(elements, min_size=2, max_size=2, unique_by=str)


@given(st.integers(2, 10**6), draw_two(st.sampled_from(UNITS)), st.randoms())
def test_changing_unit_changes_answer(number, units, rng):
    assert not same(*(f"{number}{rng.choice(spellings)}" for spellings in units))


TEMPLATES = [
    *(
        "{name}={value}",
        "{name}={value}, w=3",
        "({name}={value}, w=3)",
        r"{name}\le{value}",
        "{value} {name}^2",
    ),
    *(
        r"\frac{{{value}}}{{7}}{name}",
        r"{value}\mathbf{{{name}}}",
        r"{name}\in[0,{value}]",
        "{name}(t)=t+{value}",
    ),
    *(
        r"\{{\{{{name}\}},{value}\}}",
        r"{name}={value}\text{{ cm}}",
        r"{name}={value}e3",
        "{name}_1={value}, w=0",
    ),
]
NAMES = st.sampled_from("abkmnpqxyz")


@given(st.sampled_from(TEMPLATES), NAMES, draw_two(st.integers(1, 10**6)))
def test_changing_value_changes_answer(template, name, values):
    assert not same(*(template.format(name=name, value=value) for value in values))


@given(st.sampled_from(TEMPLATES), draw_two(NAMES), st.integers(1, 10**6))
def test_changing_variable_changes_answer(template, names, value):
    assert not same(*(template.format(name=name, value=value) for name in names))


@given(draw_two(NAMES), draw_two(st.integers(-999, 999)), st.sampled_from([", ", ",", " and ", r",\; "]))
def test_assignments_keep_their_values(names, values, separator):
    def format_assignments(names, values):
        return separator.join(f"{name}={value}" for name, value in zip(names, values, strict=True))

    assert same(format_assignments(names, values), format_assignments(names[::-1], values[::-1]))
    assert not same(format_assignments(names, values), format_assignments(names, values[::-1]))


@given(st.fractions(max_denominator=50), st.fractions(max_denominator=50), st.integers(1, 9))
def test_fractions_are_same_exactly_when_equal(a, b, factor):
    def format_fraction(value: Fraction):
        return rf"\frac{{{value.numerator * factor}}}{{{value.denominator * factor}}}"

    assert try_compute_key(format_fraction(a)) == try_compute_key(str(a)) is not None
    assert same(format_fraction(a), str(b)) == (a == b)


def combine_numbers(operands):
    """Return a strategy for pairs of a formula and its exact value, from a strategy for smaller pairs."""
    operations = [
        *((template, operator.add) for template in ("{}+{}", "{} + {}")),
        *((template, operator.sub) for template in ("{}-({})", "{} \u2212 \\left({}\\right)")),
        *((template, operator.mul) for template in ("({})({})", r"({}) \cdot ({})", "({})*({})")),
        *(
            (template, operator.truediv)
            for template in (r"\frac{{{}}}{{{}}}", "({})/({})", r"{{{} \over {}}}")
        ),
    ]
    return st.builds(
        lambda operation, a, b: (operation[0].format(a[0], b[0]), operation[1](a[1], b[1])),
        st.sampled_from(operations),
        operands,
        operands.filter(lambda operand: operand[1] != 0),
    )


NUMBER_FORMATS = [
    ("{}", lambda n: n),
    ("{}.5", lambda n: n + Fraction(1, 2)),
    ("{}e2", lambda n: 100 * n),
    ("{}^2", lambda n: n * n),
    (r"\frac7{{{}}}", lambda n: 7 / n),
    (r"\frac{{{}}}3", lambda n: n / 3),
    (r"\mathbf{{{}}}", lambda n: n),
    (r"{}\sqrt4", lambda n: 2 * n),
    (r"{}\times10^-1", lambda n: n / 10),
]
NUMBERS = st.builds(
    lambda style, n: (style[0].format(n), style[1](Fraction(n))),
    st.sampled_from(NUMBER_FORMATS),
    st.integers(1, 999),
)


@given(st.recursive(NUMBERS, combine_numbers, max_leaves=4))
def test_formula_in_any_notation_has_its_exact_value(formula_and_value):
    formula, value = formula_and_value
    assert compute_key(formula) == str(value)


FRAGMENTS = [
    *"{}()[],=<12.x^-$|",
    r"\frac",
    r"\pm",
    r"\sqrt",
    r"\{",
    r"\}",
    r"\cup",
    r"\approx",
    " and ",
    " m",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=9).map("".join) | st.text())
def test_any_answer_has_key(answer):
    assert compute_key(answer)


@pytest.mark.parametrize(
    "answer", ["(" * 149 + "1" + ")" * 149, "{" * 149 + "1" + "}" * 149, "$" * 299 + "1"]
)
def test_deeply_nested_answer_has_key(answer):
    assert compute_key(answer)


def test_worked_arithmetic_is_its_result_but_equation_is_not():
    assert same("17+26=43", "43") and same(r"7 \times 200 = 1,400", "1400")
    assert not same("17+26=44", "43") and not same("2x+3y=6", "6")


@pytest.mark.timeout(60)
def test_slow_formula_times_out_on_any_thread(monkeypatch):
    monkeypatch.setattr(sympy_pool, "TIMEOUT_SECONDS", 0.2)
    with ThreadPoolExecutor() as executor:
        assert not executor.submit(same, SLOW_FORMULA, "9").result()


def test_timeout_is_not_cached(monkeypatch):
    formula, expansion = "(x+2)^{40}", "(x^2+4x+4)^{20}"
    assert sympy_pool.canonicalize_formula.__wrapped__("1+1") == "2"  # This leaves an idle worker.
    sympy_pool._pool.idle_workers[-1].process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(sympy_pool, "TIMEOUT_SECONDS", 0.05)
    key_after_timeout = compute_key(formula)
    monkeypatch.undo()
    assert compute_key(formula) == compute_key(expansion) != key_after_timeout


@pytest.mark.anyio
async def test_slow_formula_delays_no_other(monkeypatch):
    monkeypatch.setattr(sympy_pool, "TIMEOUT_SECONDS", 3)
    slow_task = asyncio.create_task(compute_answer_key(SLOW_FORMULA))
    await asyncio.sleep(0.1)
    assert await compute_answer_key(r"\sqrt{64}") == await compute_answer_key("8")
    assert not slow_task.done()
    assert await slow_task


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (r"{1 \over {1 \over 2}}", "2"),
        (r"{{{{1 \over 2} \over 2} \over 2} \over 2}", "1/16"),
        (r"\frac{1 \over 2}{3 \over 4}", "2/3"),
        (r"\sqrt{1 \over 4}", "0.5"),
        (r"9^{1 \over 2}", "3"),
        (r"{{4 \choose 2} \choose {4 \over 2}}", "15"),
        (r"1{3 \over 4}", "1.75"),
    ],
)
def test_infix_commands_nest(formula, expected):
    assert same(formula, expected)
