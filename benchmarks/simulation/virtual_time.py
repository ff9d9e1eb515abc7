"""An event loop whose clock jumps to the next timer, so that hours of simulated time take seconds."""

import asyncio
import selectors


class _SkippingSelector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self.clock = 0.0

    def select(self, timeout=None):
        self.clock += timeout or 0
        return super().select(None if timeout is None else 0)


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Computation takes no time on this loop's clock, so a run is deterministic."""

    def __init__(self) -> None:
        self._skipping_selector = _SkippingSelector()
        super().__init__(self._skipping_selector)

    def time(self) -> float:
        return self._skipping_selector.clock

    def run_in_executor(self, executor, func, *args):
        """Run `func` inline: the clock would jump while another thread worked."""
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future
