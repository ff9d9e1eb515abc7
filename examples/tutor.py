"""A Serve deployment that calls thoughtbeam on the same Ray cluster. Start it with:

serve run --name tutor --route-prefix /tutor examples.tutor:app
"""

from ray import serve
from starlette.requests import Request

import thoughtbeam


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Tutor:
    def __init__(self) -> None:
        self._client = thoughtbeam.connect()

    async def check(self, question: str, attempt: str) -> bool | None:
        """Return whether `attempt` is correct, or None if the confidence of the search is under 0.5."""
        result = await self._client.asolve(question, effort="high", deadline=60)
        if result.answer is None or result.confidence < 0.5:
            return None
        return thoughtbeam.answers.same(result.answer, attempt)

    async def __call__(self, request: Request) -> dict:
        return {"right": await self.check(**await request.json())}


app = Tutor.bind()
