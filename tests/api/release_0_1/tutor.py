"""Your own Serve deployment, which calls thoughtbeam on the same Ray cluster:

serve run --name tutor --route-prefix /tutor examples.tutor:app
"""

from ray import serve
from starlette.requests import Request

import thoughtbeam


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Tutor:
    def __init__(self) -> None:
        self._solver = thoughtbeam.connect()

    async def check(self, question: str, attempt: str) -> bool | None:
        """Whether a pupil's answer is right, or None if the model is unsure."""
        result = await self._solver.asolve(question, effort="high", deadline=60)
        if result.answer is None or result.confidence < 0.5:
            return None
        return thoughtbeam.answers.same(result.answer, attempt)

    async def __call__(self, request: Request) -> dict:
        return {"right": await self.check(**await request.json())}


app = Tutor.bind()
