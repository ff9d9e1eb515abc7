"""A policy that declares an option of its own, for a service that runs in another process."""

from pydantic import Field

from thoughtbeam.policies import MethodOptions, Policy
from thoughtbeam.policies.events import Finish


class QuorumOptions(MethodOptions):
    quorum: int = Field(2, ge=1)


class StopAtQuorum(Policy):
    options_model = QuorumOptions

    def on_finished(self, event):
        quorum = self.method_options.quorum
        return [Finish(f"quorum_of_{quorum}")] if len(self.completed) >= quorum else []
