"""What the benchmarks' command lines have in common."""

import argparse

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help keeps the line breaks of `description`, a module's docstring."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
