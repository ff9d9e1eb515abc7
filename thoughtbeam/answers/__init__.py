"""Extracts the final answer of a trace, and decides whether two answers are the same."""

from thoughtbeam.answers.choices import find_choices
from thoughtbeam.answers.equality import same
from thoughtbeam.answers.extraction import extract

__all__ = ["extract", "find_choices", "same"]
