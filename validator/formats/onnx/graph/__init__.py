"""What follows from a graph: operator traits, types, shapes and constants."""
