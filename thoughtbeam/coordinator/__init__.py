"""The coordinator of all searches: jobs, admission, defaults, the engine pool and metrics."""
