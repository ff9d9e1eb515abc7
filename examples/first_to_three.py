"""A custom method that stops early. Register it in the service's settings:

policies:
  first-to-three: examples.first_to_three:FirstToThree
"""

from thoughtbeam.policies import Policy
from thoughtbeam.policies.events import Action, Finish, Finished
from thoughtbeam.policies.voting import count_votes


class FirstToThree(Policy):
    """Stops as soon as three traces give the same answer."""

    def on_finished(self, event: Finished) -> list[Action]:
        candidates = count_votes(self.completed, self.weights())
        return [Finish("three_agree")] if candidates and candidates[0].vote.count >= 3 else []
