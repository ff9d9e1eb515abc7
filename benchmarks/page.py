"""Measures the page's main-thread time on a synthetic search, streamed as the service streams one.

python -m benchmarks.page --traces 256 --tokens 30000 --screenshots DIRECTORY
"""

import json
import random
import shutil
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

from playwright.sync_api import Page, sync_playwright

from benchmarks.arguments import build_parser
from thoughtbeam.api.page import render_page

_PROMPT_LENGTH, _THOUGHT_LENGTH, _EVENT_COUNT = 100, 50, 100
_WORDS = ["so", "we", "have", "x^2", "+", "3y", "=", "17", "then", "wait,", "check", "the", "case", "where"]
_VIEWPORTS = {"desktop": (1280, 720), "phone": (390, 664)}


def generate_trace(trace_id: int, root_count: int, token_count: int) -> dict[str, Any]:
    """Return a completed trace. One with an id of at least `root_count` forks from the middle of a root."""
    rng, is_fork = random.Random(trace_id), trace_id >= root_count
    inherited_count = token_count // _THOUGHT_LENGTH // 2 * _THOUGHT_LENGTH * is_fork
    score = rng.uniform(0.3, 0.7)
    thoughts = [
        {
            "text": " ".join(rng.choices(_WORDS, k=_THOUGHT_LENGTH)) + rng.choice([".\n\n"] * 9 + [" "]),
            "tokens": _THOUGHT_LENGTH,
            "score": score + rng.uniform(-0.1, 0.1),
        }
        for _ in range(int((token_count - inherited_count) * rng.uniform(0.8, 1)) // _THOUGHT_LENGTH)
    ]
    return {
        "id": trace_id,
        "parent": rng.randrange(root_count) if is_fork else None,
        "fork_at": _PROMPT_LENGTH + inherited_count,
        "engine": f"engine{trace_id % 4}",
        "status": "completed",
        "tokens": len(thoughts) * _THOUGHT_LENGTH,
        "score": score,
        "answer": rng.choice(["204", "204", "204", "113", "96"]),
        "thoughts": thoughts,
    }


def generate_events(traces: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield `_EVENT_COUNT` progress events in which all traces advance equally, and then the result."""
    max_length = max(trace["fork_at"] + trace["tokens"] for trace in traces)
    voters: dict[str, list[int]] = {}
    ended_ids: set[int] = set()
    for index in range(1, _EVENT_COUNT + 1):
        position, lanes, generated_count = max_length * index // _EVENT_COUNT, [], 0
        for trace in (trace for trace in traces if trace["fork_at"] <= position):
            token_count = min(trace["tokens"], position - trace["fork_at"])
            generated_count += token_count
            if token_count < trace["tokens"]:
                lanes.append(
                    trace | {"tokens": token_count, "status": None, "answer": None, "thoughts": None}
                )
            elif trace["id"] not in ended_ids:
                ended_ids.add(trace["id"])
                voters[trace["answer"]] = [*voters.get(trace["answer"], []), trace["id"]]
                lanes.append(trace)
        statistics = {
            "votes": [
                {"answer": answer, "weight": len(ids), "count": len(ids), "traces": ids}
                for answer, ids in sorted(voters.items(), key=lambda item: -len(item[1]))
            ],
            "confidence": None,
            "usage": {"prompt_tokens": _PROMPT_LENGTH, "generated_tokens": generated_count, "complete": True},
            "seconds": index,
        }
        yield statistics | {"event": "progress", "running": len(traces) - len(ended_ids), "lanes": lanes}
    yield statistics | {
        "event": "result",
        "answer": "204",
        "text_trace": voters["204"][0],
        "model": "synthetic",
        "method": "gambit",
        "stop_reason": "all_completed",
        "traces": traces,
    }


def start_server(stream: bytes) -> str:
    """Serve the page on loopback, with `stream` as the response to any search, and return its URL."""
    bodies = {
        "/": render_page().encode(),
        "/v1/status": b'{"model": "", "methods": ["gambit"]}',
        "/v1/solve": stream,
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response_only(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(bodies[self.path])

        def do_POST(self) -> None:
            self.do_GET()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/"


def measure_page(page: Page, url: str) -> str:
    """Return the main thread's CPU time for a whole search, and for selecting one trace."""
    page.goto(url)
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def get_cpu_seconds() -> float:
        page.evaluate("new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))")
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    page.get_by_label("Question").fill("How many minutes does the walk take, with the time in the shop?")
    initial_seconds = get_cpu_seconds()
    page.get_by_role("button", name="Solve").click()
    page.get_by_text("Answer: 204").wait_for(timeout=300_000)
    stream_end_seconds = get_cpu_seconds()
    page.evaluate("view.selectTrace(view.state.traces.length - 1)")
    selection_seconds = get_cpu_seconds() - stream_end_seconds
    return (
        f"{stream_end_seconds - initial_seconds:.2f} s for the stream, "
        f"{1000 * selection_seconds:.0f} ms to select a trace"
    )


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--traces", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=30_000)
    parser.add_argument("--screenshots", type=Path, help="The directory for a screenshot of each viewport.")
    arguments = parser.parse_args()
    root_count = arguments.traces * 3 // 4
    traces = [generate_trace(index, root_count, arguments.tokens) for index in range(arguments.traces)]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in generate_events(traces))
    print(f"{_EVENT_COUNT} progress events and the result: {len(stream) / 1e6:.0f} MB")
    url = start_server(stream.encode())
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for name, (width, height) in _VIEWPORTS.items():
            page = browser.new_page(viewport={"width": width, "height": height}, has_touch=name == "phone")
            print(f"{name}: {measure_page(page, url)}")
            if arguments.screenshots:
                page.screenshot(path=arguments.screenshots / f"{name}.png")
            page.close()


if __name__ == "__main__":
    main()
