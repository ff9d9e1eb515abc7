"""Verifiers: Python functions that judge a completed trace. `docs/verifiers.md` describes them."""

from thoughtbeam.verifiers.verdict import Verdict

__all__ = ["Verdict"]
