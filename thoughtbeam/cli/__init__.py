"""The `thoughtbeam` command."""
