"""Measuring a tensor's blocks against their source."""
