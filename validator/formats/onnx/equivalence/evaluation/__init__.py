"""Evaluates terms on small seeded inputs, under limits of work and size."""
