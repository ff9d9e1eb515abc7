"""Policies that misbehave, for tests of the service's fault handling."""

import re
from pathlib import Path

from thoughtbeam.policies import Majority


class RaisingPolicy(Majority):
    def on_finished(self, event):
        raise SystemExit(self.settings.stop[0])


class BlockingPolicy(Majority):
    """Blocks the event loop forever, holding the GIL, if the file named by its stop string exists."""

    def begin(self):
        if (trigger_file := Path(self.settings.stop[0])).exists():
            trigger_file.unlink()
            re.match("(a+)+$", "a" * 100 + "b")
        return super().begin()
