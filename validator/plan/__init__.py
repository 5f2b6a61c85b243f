"""From what was typed to the pairs that are checked."""
