"""Streaming error measures. They measure, and leave the judging to the steps."""
