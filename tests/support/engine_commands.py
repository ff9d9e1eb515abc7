"""Builds engine commands, and steps an engine directly, without a server or a coordinator."""

import random

from tests.support import tiny
from thoughtbeam.engine.protocol import pack_tokens
from thoughtbeam.protos import engine_pb2 as pb


def make_prompt(length, seed=0):
    return random.Random(seed).choices(range(1, tiny.VOCABULARY_SIZE), k=length)


def make_start_command(
    key, tokens, new_token_count, temperature=1.0, seed=None, stride=999, sampling=(), **fields
):
    sampling = pb.Sampling(
        **{"temperature": temperature, "top_p": 1, "seed": key if seed is None else seed, **dict(sampling)}
    )
    limits = {"limit": len(tokens) + new_token_count, "stride": stride, "scored_to": len(tokens)}
    return pb.Command(
        start=pb.Start(key=key, tokens=pack_tokens(tokens), sampling=sampling, **limits, **fields)
    )


def run_until_idle(engine, *commands):
    """Apply `commands`, step until no trace can progress, and return the updates by trace key."""
    engine.apply_commands(commands)
    while engine.step():
        pass
    report = engine.take_report()
    return {update.key: update for update in report.updates} if report else {}
