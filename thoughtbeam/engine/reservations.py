"""Allocates an engine's KV tokens and distiller slots, which two coordinators share during an upgrade."""

from collections import Counter

from thoughtbeam.engine.protocol import get_coordinator_id
from thoughtbeam.protos import engine_pb2 as pb


class Reservations:
    """Decides when a new trace may enter the decoder.

    A coordinator admits only what fits, but cannot see another coordinator's searches. So while another
    coordinator has traces here, a new search waits, in order of arrival, until its reservation fits too.
    """

    def __init__(self, kv_tokens: int, distiller_slot_count: int) -> None:
        self._kv_tokens = kv_tokens
        self._granted: dict[int, pb.Start] = {}
        self._granted_searches: Counter[int] = Counter()
        self._waiting: dict[int, pb.Start] = {}
        # This maps each slot to its distiller id, least recently used slot first.
        self._slot_distillers: dict[int, int] = dict.fromkeys(range(distiller_slot_count), 0)
        self._slot_trace_counts: Counter[int] = Counter()

    def add_request(self, start: pb.Start) -> None:
        self._waiting[start.key] = start

    def is_granted(self, key: int) -> bool:
        return key in self._granted

    def grant_waiting_requests(self) -> list[int]:
        """Grant the requests that fit, setting `sampling.distiller.slot`. Return the keys that still wait."""
        searches: dict[int, list[pb.Start]] = {}
        for start in self._waiting.values():
            searches.setdefault(start.search, []).append(start)
        is_kv_exhausted = False
        for search, starts in searches.items():
            if search not in self._granted_searches:
                is_kv_exhausted = is_kv_exhausted or not self._fits_kv_cache(search, starts)
                if is_kv_exhausted:
                    continue
            for start in starts:
                if not start.sampling.explore or self._acquire_slot(start.sampling.distiller):
                    self._granted[start.key] = self._waiting.pop(start.key)
                    self._granted_searches[search] += 1
        return list(self._waiting)

    def release_request(self, key: int) -> None:
        if self._waiting.pop(key, None) is not None:
            return
        start = self._granted.pop(key)
        self._granted_searches[start.search] -= 1
        if not self._granted_searches[start.search]:
            del self._granted_searches[start.search]
        if start.sampling.explore:
            slot = start.sampling.distiller.slot
            self._slot_trace_counts[slot] -= 1
            self._slot_distillers[slot] = self._slot_distillers.pop(slot)

    def _fits_kv_cache(self, search: int, starts: list[pb.Start]) -> bool:
        if all(
            get_coordinator_id(other_search) == get_coordinator_id(search)
            for other_search in self._granted_searches
        ):
            return True
        reserved_tokens = sum(start.reserved_kv_tokens for start in (*self._granted.values(), *starts))
        return reserved_tokens <= self._kv_tokens

    def _acquire_slot(self, distiller: pb.Distiller) -> bool:
        """Use the slot that holds `distiller.id`, or else the least recently used one that has no traces."""
        slots = [slot for slot, distiller_id in self._slot_distillers.items() if distiller_id == distiller.id]
        slots += [slot for slot in self._slot_distillers if not self._slot_trace_counts[slot]]
        if slots:
            distiller.slot = slots[0]
            self._slot_distillers[distiller.slot] = distiller.id
            self._slot_trace_counts[distiller.slot] += 1
        return bool(slots)
