"""Reads a completed trace's answer, and has the search's verifier judge it."""

import asyncio
from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple

from thoughtbeam.models.trace_reader import TraceText
from thoughtbeam.policies.tree import Trace
from thoughtbeam.search.inputs import SearchInputs
from thoughtbeam.search.signals import read_answer
from thoughtbeam.verifiers import Verdict

_MAX_INLINE_DECODE_TOKENS = 2048


class Judgement(NamedTuple):
    answer: str | None = None
    group: str | None = None
    verdict: Verdict = Verdict()
    text_digest: str | None = None
    """It is set for a trace that passed."""


async def judge_trace(
    trace: Trace, decode_trace: Callable[[Trace], TraceText], inputs: SearchInputs
) -> Judgement:
    """A long trace is decoded in a thread, since hundreds of them can end in one report."""
    is_short = trace.inherited_token_count + len(trace.tokens) <= _MAX_INLINE_DECODE_TOKENS
    text, parts, _ = decode_trace(trace) if is_short else await asyncio.to_thread(decode_trace, trace)
    if inputs.verifier is None or parts.reply is None:
        return Judgement(*await read_answer(parts, inputs.choices))
    verdict = await inputs.verifier.verify_trace(inputs.row, parts.reply)
    if verdict.passed is False or verdict[:3] == (None, None, None):
        return Judgement(verdict=verdict)
    if verdict.key:
        answer, group = verdict.key, _compute_digest(verdict.key)
    else:
        extracted_answer, extracted_group = await read_answer(parts, inputs.choices)
        answer = extracted_answer or parts.reply.strip()  # A reply that states no answer is its own answer.
        group = extracted_group or _compute_digest(answer)
    return Judgement(answer or None, group, verdict, _compute_digest(text) if verdict.passed else None)


def _compute_digest(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=16).hexdigest()
