"""Verifiers for the simulated engine, whose traces end with a boxed 1, 2 or 3."""

import os
import time

import numpy as np

from thoughtbeam.errors import InvalidInput


def pass_target(row, text):
    if "target" not in row:
        raise InvalidInput("it has no target")
    print("This must not reach the worker's replies.")
    return np.bool_(text.endswith(f"{{{row['target']}}}"))


def pass_two(row, text):
    return text.endswith("{2}")


def score_digit(row, text):
    return {"1": 0.01, "2": 0.02, "3": 1}[text[-2]]


def key_by_parity(row, text):
    return "odd" if text[-2] in "13" else None


def key_by_columns(row, text):
    return ",".join(sorted(row))


def fail_by_digit(row, text):
    if text[-2] == "2":
        time.sleep(100)
    if text[-2] == "3":
        os._exit(1)
    return True


def raise_on_one(row, text):
    return 1 / (int(text[-2]) - 1) > 0


def return_answer_as_number(row, text):
    return 42


def pass_slowly(row, text):
    time.sleep(row["seconds"])
    return True
