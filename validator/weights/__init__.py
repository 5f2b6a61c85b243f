"""Judges stored weights against their source, whatever their format. `judge.check_weights` is the way in."""
