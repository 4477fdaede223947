"""These tests run with `make test-paddleformers`, and are left out where it is not installed."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("paddleformers") else ["test_*.py"]
