"""Files, paths, limits and child processes. Nothing here knows about models."""
