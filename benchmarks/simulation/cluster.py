"""Runs the real coordinator, engine, server and protocol over a decoder that has no model."""

import asyncio
import random
import time
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np

from benchmarks.simulation.paged_decoder import BLOCK_SIZE, PagedDecoder, RequestOutput, join_outputs
from thoughtbeam.coordinator.coordinator import Coordinator
from thoughtbeam.engine.engine import Engine
from thoughtbeam.engine.server import EngineServer
from thoughtbeam.engine.thought_scoring import ThoughtBoundaries, ThoughtScorer
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.models.tokenizer import load_tokenizer
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.options import Query
from thoughtbeam.settings import Settings

HIDDEN = 8
"""The hidden size of the simulated model."""


class SimulatedDecoder(PagedDecoder):
    """Generates thoughts of random letters, and after about `length` tokens boxes a digit and stops.

    Its tokens and scores depend only on the seed and the position.
    """

    def __init__(
        self,
        tokenizer,
        length=200,
        kv_tokens=1 << 20,
        slots=256,
        seconds=0.0005,
        ending=None,
        beginning=None,
        endings=None,
    ):
        """`beginning` is a pair of texts: the end of the prompt, and what is generated first after it.

        A trace's seed selects one of `endings`, which replace the boxed digits. `ending` is one for all.
        """
        super().__init__(kv_tokens, slots)
        self.length, self.seconds = length, seconds
        self.samplings = deque(maxlen=1000)
        self.generated = 0
        self.failure = None
        encode = tokenizer.encode
        self._letter_tokens, self._blank_line_token = encode("abcdefgh"), encode("\n\n")[0]
        self._prompt_end, self._beginning = map(encode, beginning) if beginning else ([], [])
        endings = endings or [ending or f"\\boxed{{{digit}}}" for digit in (1, 1, 1, 2, 3)]
        self._endings = [[*encode(text), 0] for text in endings]
        # After a forced answer's lead it closes the box, and does not stop.
        lead = encode("is $\\boxed{")
        self._forced_continuations = [(lead, encode("4")[0]), (lead + encode("4"), encode("}")[0])]

    def add_request(self, key, tokens, sampling, max_length):
        self.samplings.append(sampling)
        super().add_request(key, tokens, sampling, max_length)

    def step(self):
        if self.failure:
            raise self.failure
        ready = self.schedule()
        time.sleep(self.seconds)
        return join_outputs([self._decode_token(key, sequence) for key, sequence in ready.items()])

    def _decode_token(self, key, sequence):
        tokens, seed = sequence.tokens, sequence.sampling.seed
        rng = random.Random(seed * 100_003 + len(tokens))
        score = random.Random(seed).uniform(0.2, 0.8) + rng.uniform(-0.1, 0.1)
        self.append_tokens(sequence, [self._sample_token(sequence, rng)])
        end = (
            pb.END_COMPLETED
            if tokens[-1] == 0
            else pb.END_TRUNCATED
            if len(tokens) == sequence.max_length
            else pb.END_NONE
        )
        if end:
            self.abort_request(key)
        self.generated += 1
        cached_tokens, sequence.cached_tokens = sequence.cached_tokens, None
        hidden = self._sample_hidden_state(sequence, rng) if sequence.sampling.features else None
        return RequestOutput(key, tokens[-1:], -rng.random(), 5 * score, score, cached_tokens, end, hidden)

    def _sample_hidden_state(self, sequence, rng):
        """Return noise with a large mean, whose first feature correlates with the answer being 1."""
        hidden = np.array([rng.gauss(40, 4) for _ in range(HIDDEN)], np.float16)
        hidden[0] += 12 * (self._endings[sequence.sampling.seed % len(self._endings)] == self._endings[0])
        return hidden

    def _sample_token(self, sequence, rng):
        tokens = sequence.tokens
        for matched_tokens, token in self._forced_continuations:
            if tokens[-len(matched_tokens) :] == matched_tokens:
                return token
        for matched_count, token in enumerate(self._beginning):
            matched_tokens = self._prompt_end + self._beginning[:matched_count]
            if tokens[-len(matched_tokens) :] == matched_tokens:
                return token
        ending = self._endings[sequence.sampling.seed % len(self._endings)]
        for matched_count in range(len(ending) - 1, 0, -1):
            if tokens[-matched_count - 1 :] == [self._blank_line_token, *ending[:matched_count]]:
                return ending[matched_count]
        if tokens[-1] == self._blank_line_token and len(tokens) > self.length * rng.uniform(1, 2):
            return ending[0]
        return self._blank_line_token if rng.random() < 0.1 else rng.choice(self._letter_tokens)


def build_simulated_engine(tokenizer, reasoning_format=None, **options):
    decoder = SimulatedDecoder(tokenizer, **options)
    info = pb.EngineInfo(
        device="cpu",
        attention="simulated",
        scorer="simulated",
        scores_are_probabilities=True,
        scorer_is_validated=True,
        typical_length=decoder.length,
        reasoning_format=reasoning_format,
        context_length=4096,
        block_size=BLOCK_SIZE,
        distillers=2,
        kv_tokens=decoder.kv_tokens,
        max_traces=decoder.max_num_seqs,
    )
    return Engine(
        decoder,
        ThoughtScorer(ThoughtBoundaries(tokenizer.decode([[token] for token in range(len(tokenizer))]))),
        info,
    )


def load_simulated_engine(tokenizer_directory, **options):
    return build_simulated_engine(load_tokenizer(tokenizer_directory), **options)


def make_query(**options):
    return Query(**{"question": "Why?", "method": "gambit", "seed": 1, **options})


class SimulatedModelFiles(ModelFiles):
    def compute_digests(self):
        return {}


class Cluster:
    """A coordinator and its engines, connected by gRPC on loopback."""

    def __init__(self, tokenizer_directory, stack, settings):
        self.tokenizer = load_tokenizer(tokenizer_directory)
        self.coordinator = Coordinator(
            SimulatedModelFiles("tiny", tokenizer_directory, None), Settings(**settings)
        )
        self.servers, self.decoders = [], []
        self._stack = stack

    async def add(self, load=None, stall_seconds=120, **options):
        def load_and_record_decoder():
            engine = load() if load else build_simulated_engine(self.tokenizer, **options)
            self.decoders.append(engine.decoder)
            return engine

        server = EngineServer(stall_seconds)
        await server.start(load_and_record_decoder, f"engine{len(self.servers)}", "127.0.0.1")
        self._stack.push_async_callback(server.stop)
        self.servers.append(server)
        await self.register(server.info)

    async def register(self, info):
        self.coordinator.engine_pool.register_engine(info)
        await self.wait_until(
            lambda: info.id in [engine.id for engine in self.coordinator.get_status().engines]
        )

    async def search(self, query):
        return (await self.coordinator.solve(query)).unpack()

    def start_search(self, **options):
        return asyncio.create_task(self.search(make_query(**options)))

    async def astatus(self):
        return self.coordinator.get_status()

    async def wait_until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.002)

    async def wait_until_idle(self):
        def is_idle():
            status = self.coordinator.get_status()
            are_engines_idle = all(
                not engine.live_traces and engine.free_kv_tokens == engine.kv_tokens
                for engine in status.engines
            )
            return are_engines_idle and not status.searches and not status.queued_searches

        await self.wait_until(is_idle)


@asynccontextmanager
async def start_cluster(tokenizer_directory, *engine_options, **settings):
    """Yield a `Cluster` with one engine for each of `engine_options`, the arguments of `Cluster.add`."""
    async with AsyncExitStack() as stack:
        cluster = Cluster(tokenizer_directory, stack, settings)
        for options in engine_options:
            await cluster.add(**options)
        stack.push_async_callback(cluster.coordinator.close)
        yield cluster
