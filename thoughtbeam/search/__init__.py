"""One search: its rounds, limits, placement and result. It uses asyncio, and no Ray."""
