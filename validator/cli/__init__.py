"""The `quantvet` command."""

import sys

try:
    from validator.cli.group import main
except KeyboardInterrupt:  # Imports take most of a short run, and the group cannot catch what comes before it.
    print("quantvet: Interrupted.", file=sys.stderr)
    sys.exit(130)

__all__ = ["main"]
