"""Builds the Serve application, and starts it on one machine."""
