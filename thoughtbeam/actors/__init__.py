"""The three Serve deployments: the gateway, the coordinator and the engines."""

# Searches queue in the coordinator. If Serve queued them, engine registrations would wait behind them.
MAX_ONGOING_REQUESTS = 1_000_000
