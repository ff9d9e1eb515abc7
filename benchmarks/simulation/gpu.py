"""Runs the real engine logic over a simulated H100, which decodes Qwen3-4B many steps at a time."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.simulation.paged_decoder import PagedDecoder, PagedSequence, RequestOutput, join_outputs
from thoughtbeam.engine.decoder import StepOutput
from thoughtbeam.engine.engine import Engine
from thoughtbeam.engine.thought_scoring import ThoughtBoundaries, ThoughtScorer
from thoughtbeam.protos import engine_pb2 as pb

KV_TOKENS, SLOT_COUNT = 400_000, 256
BYTES_PER_SECOND, _FLOPS = 0.75 * 3.35e12, 0.5 * 989e12  # These are fractions of the peak figures.
_WEIGHT_BYTES, _KV_BYTES_PER_TOKEN = 8.0e9, 147_456
_FLOP_PER_TOKEN, _FLOP_PER_KEY = 8.0e9, 589_824
_STEP_OVERHEAD_SECONDS = 0.0015
_MIN_THOUGHT_TOKENS = 16
_MAX_PROMPT_TOKENS = 200
# These tokens follow the prompt, and are equal in all descendants of a root.
_QUALITY_TOKENS = slice(_MAX_PROMPT_TOKENS, _MAX_PROMPT_TOKENS + 4)

TraceOutcomes = Sequence[tuple[int, int]]
"""For each recorded trace of one question: its length in tokens, and a number that stands for its answer."""


def estimate_step_seconds(token_count: float, read_kv_tokens: float, attended_keys: float) -> float:
    """Return a decode step's time. `attended_keys` is the context length summed over its tokens."""
    linear_seconds = max(_WEIGHT_BYTES / BYTES_PER_SECOND, token_count * _FLOP_PER_TOKEN / _FLOPS)
    attention_seconds = max(
        read_kv_tokens * _KV_BYTES_PER_TOKEN / BYTES_PER_SECOND, attended_keys * _FLOP_PER_KEY / _FLOPS
    )
    return _STEP_OVERHEAD_SECONDS + linear_seconds + attention_seconds


def format_question(index: int) -> str:
    """Return the question that makes a simulated engine use `questions[index]` of its `Workload`."""
    return f"#{index}?"


@dataclass
class GpuCounters:
    """Accumulates statistics over the engines that share this object."""

    generated_tokens: int = 0
    recomputed_tokens: int = 0
    """Tokens that were prefilled for a fork or for a paused trace."""
    attended_tokens: float = 0
    distinct_tokens: float = 0
    """As `attended_tokens`, but with a shared prefix counted once a step."""
    busy_seconds: float = 0


class Workload:
    """Gives each simulated trace the length and the answer of a recorded trace of its question."""

    def __init__(self, tokenizer, questions: Sequence[TraceOutcomes]) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = tokenizer.decode([[token] for token in range(len(tokenizer))])
        (self.blank_line_token,) = tokenizer.encode("\n\n")
        letters = tokenizer.encode("bcdfghjk")
        self.text_tokens = random.Random(0).choices(letters, k=99_991)
        self._questions = questions
        self._outcomes: dict[int, tuple[int, int] | None] = {}

    def get_outcome(self, tokens: list[int], seed: int) -> tuple[int, int] | None:
        """Return the final length and answer of the trace with `seed`, or None if it never completes."""
        if seed not in self._outcomes:
            index = int(re.search(r"#(\d+)\?", self.tokenizer.decode(tokens[:_MAX_PROMPT_TOKENS]))[1])
            outcomes = self._questions[index % len(self._questions)]
            longer_outcomes = [outcome for outcome in outcomes if outcome[0] > len(tokens)]
            self._outcomes[seed] = random.Random(seed).choice(longer_outcomes or [None])
        return self._outcomes[seed]


class SimulatedGpu(PagedDecoder):
    def __init__(self, workload: Workload, counters: GpuCounters, step_count: int, block_size: int) -> None:
        """`step` takes `step_count` decode steps at once. Larger counts and blocks simulate faster."""
        super().__init__(KV_TOKENS, SLOT_COUNT, block_size)
        self.step_seconds = 0.0
        """The simulated duration of the last call of `step`."""
        self.busy_seconds = 0.0
        self._workload, self._counters, self._step_count = workload, counters, step_count

    def step(self) -> StepOutput | None:
        self.step_seconds = 0
        if not (ready := self.schedule()):
            return None
        step_count = min(
            self._step_count, max(sequence.length_limit - len(sequence.tokens) for sequence in ready.values())
        )
        # Each block is read once a step. Held traces are assumed to have an average share of the blocks.
        distinct_tokens = self.count_used_tokens() * len(ready) / len(self.get_running_keys())
        attended_tokens = sum(len(sequence.tokens) for sequence in ready.values())
        self.step_seconds = step_count * estimate_step_seconds(len(ready), distinct_tokens, attended_tokens)
        self.step_seconds += sum(map(self._simulate_prefill, ready.values()))
        self._counters.attended_tokens += step_count * attended_tokens
        self._counters.distinct_tokens += step_count * distinct_tokens
        self.busy_seconds += self.step_seconds
        self._counters.busy_seconds += self.step_seconds
        return join_outputs(
            [self._decode_tokens(key, sequence) for key, sequence in ready.items()], step_count
        )

    def _simulate_prefill(self, sequence: PagedSequence) -> float:
        """Return the seconds that a newly scheduled sequence takes to prefill."""
        if sequence.cached_tokens is None:
            return 0
        length = len(sequence.tokens)
        uncached_tokens = length - sequence.cached_tokens
        self._counters.recomputed_tokens += uncached_tokens * (length > _MAX_PROMPT_TOKENS)
        mean_context = (length + sequence.cached_tokens) / 2
        return uncached_tokens * (_FLOP_PER_TOKEN + _FLOP_PER_KEY * mean_context) / _FLOPS

    def _decode_tokens(self, key: int, sequence: PagedSequence) -> RequestOutput:
        workload, seed, position = self._workload, sequence.sampling.seed, len(sequence.tokens)
        length, answer = workload.get_outcome(sequence.tokens, seed) or (sequence.max_length, 0)
        count = max(1, min(self._step_count, sequence.length_limit - position, length - position))
        offset = hash((seed, position)) % (len(workload.text_tokens) - count)
        tokens, end = workload.text_tokens[offset : offset + count], pb.END_NONE
        if position + count >= sequence.max_length:
            end = pb.END_TRUNCATED
        elif position + count >= length:
            tokens, end = [*workload.tokenizer.encode(f"\\boxed{{{answer}}}"), 0], pb.END_COMPLETED
        elif count >= _MIN_THOUGHT_TOKENS:
            tokens[-2] = workload.blank_line_token
        self.append_tokens(sequence, tokens)
        self._counters.generated_tokens += len(tokens)
        # A fork inherits its root's quality, so the winners of a search cluster in a few subtrees.
        quality = 0.3 + 0.4 * (hash(tuple(sequence.tokens[_QUALITY_TOKENS])) % 1000 / 1000)
        score = quality + 0.1 * (seed % 100 / 100 - 0.5) + 0.2 * (offset % 100 / 100 - 0.5)
        if end:
            self.abort_request(key)
        cached_tokens, sequence.cached_tokens = sequence.cached_tokens, None
        return RequestOutput(key, tokens, -0.5, 20 * score, score, cached_tokens, end)


class SimulatedGpuEngine(Engine):
    def __init__(self, workload: Workload, decoder: SimulatedGpu) -> None:
        info = pb.EngineInfo(
            protocol=pb.PROTOCOL_CURRENT,
            device="cuda",
            attention="simulated",
            scorer="simulated",
            scores_are_probabilities=True,
            scorer_is_validated=True,
            context_length=262_144,
            block_size=decoder.block_size,
            kv_tokens=KV_TOKENS,
            max_traces=SLOT_COUNT,
            distillers=8,
        )
        super().__init__(
            decoder, ThoughtScorer(ThoughtBoundaries(workload.vocabulary)), info, lambda: decoder.busy_seconds
        )
