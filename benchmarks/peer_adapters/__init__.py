"""One module for each peer that ../peers.py lists. Each imports its peer's package."""
