"""A method of your own. Name it in the service's settings:

policies:
  first-to-three: examples.first_to_three:FirstToThree
"""

from thoughtbeam.policies import Policy
from thoughtbeam.policies.events import Action, Finish, Finished


class FirstToThree(Policy):
    """Stop as soon as three traces agree."""

    def on_finished(self, event: Finished) -> list[Action]:
        agreeing = sum(trace.group == event.group for trace in self.completed)
        return [Finish("three_agree")] if event.group is not None and agreeing >= 3 else []
