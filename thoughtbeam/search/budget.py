"""Grants a search's token budget to its traces in parts, so that engines cannot overspend between reports."""

import asyncio
from collections.abc import Callable, Collection
from typing import Protocol

from thoughtbeam.errors import Unavailable
from thoughtbeam.search.live_trace import LiveTrace

_MAX_GRANT_TOKENS = 256
_WRITES_PER_BUDGET = 64  # Each write reserves this fraction of the budget ahead, which a retry then forfeits.


class Budget:
    def __init__(self, token_count: int) -> None:
        self._total_token_count = self._free_token_count = token_count
        self.withheld_token_count = 0
        """The part of the free tokens that `allocate_tokens` does not grant."""

    def take_grants(self, grant_tokens: int, max_count: int) -> int:
        """Spend up to `max_count` grants of `grant_tokens` each, withheld or not. Return how many."""
        count = min(max_count, self._free_token_count // grant_tokens)
        self._free_token_count -= count * grant_tokens
        return count

    def allocate_tokens(self, running: Collection[LiveTrace]) -> bool:
        """Grant more to each trace that has used its grant. Return False if the budget runs out first."""
        grants = self._plan_grants(running)
        for live, grant in grants.items():
            if grant:
                self._free_token_count -= grant
                live.set_budget_position(live.trace.length + grant)
        return all(grants.values())

    def count_tokens_after_allocation(self, running: Collection[LiveTrace]) -> int:
        """Return how many tokens engines may have generated after `allocate_tokens(running)`."""
        return self._total_token_count - self._free_token_count + sum(self._plan_grants(running).values())

    def release_unused_tokens(self, ended: LiveTrace) -> None:
        self._free_token_count += max(0, ended.budget_position - ended.trace.length)

    def _plan_grants(self, running: Collection[LiveTrace]) -> dict[LiveTrace, int]:
        # Small grants leave little unspent at the end, and little with traces that are still queued.
        free_token_count, grants = max(0, self._free_token_count - self.withheld_token_count), {}
        max_grant = max(1, min(_MAX_GRANT_TOKENS, free_token_count // (2 * len(running) or 1)))
        for live in running:
            if live.trace.length >= live.budget_position and not live.final_status:
                grants[live] = min(max_grant, 1 + len(live.trace.tokens), free_token_count)
                free_token_count -= grants[live]
        return grants


class CounterStore(Protocol):
    """Integers that outlive the coordinator."""

    async def get(self, key: str) -> int | None: ...

    async def put(self, key: str, value: int) -> None: ...

    async def delete(self, key: str) -> None: ...


class BudgetLedger:
    """Records a request's spending outside the coordinator, so that a retry gets only the remaining budget.

    The record is written before tokens are granted to engines. It therefore covers tokens that were generated
    but not yet reported when the coordinator was lost.
    """

    def __init__(self, store: CounterStore, key: str) -> None:
        self._store, self._key = store, key
        self._budget = 0
        self._earlier_token_count = 0
        self._reserved_token_count = 0
        self._deletion: asyncio.Task[None] | None = None

    async def load_spent_tokens(self, budget: int) -> int:
        """Return the part of `budget` that earlier attempts may have spent."""
        self._budget = budget
        self._earlier_token_count = await self._store.get(self._key) or 0
        return min(budget, self._earlier_token_count)

    async def load_remaining_budget(self, budget: int) -> int:
        """Return the part of `budget` that earlier attempts left. Raises `Unavailable` if there is none."""
        if await self.load_spent_tokens(budget) == budget:
            raise Unavailable(f"the coordinator was lost after the search had spent its budget of {budget:,}")
        return budget - self._earlier_token_count

    async def reserve_tokens(self, get_required_count: Callable[[], int]) -> None:
        """Return once the record covers this attempt's `get_required_count()`, which may grow meanwhile."""
        while (required_count := get_required_count()) > self._reserved_token_count:
            reserved_count = required_count + self._budget // _WRITES_PER_BUDGET
            await self._store.put(self._key, self._earlier_token_count + reserved_count)
            self._reserved_token_count = reserved_count

    async def settle_tokens(self, token_count: int) -> None:
        """Replace this attempt's reservation with `token_count`, once no engine holds any of its traces."""
        await self._store.put(self._key, self._earlier_token_count + token_count)

    def schedule_deletion(self) -> None:
        if self._budget:
            self._deletion = asyncio.create_task(self._store.delete(self._key))
