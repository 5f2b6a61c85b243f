"""Tensors whose bytes stay on disk: element types, payloads, and lazy views."""
