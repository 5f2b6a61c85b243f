"""One view of a report: what to say, in which words and in which order. The renderers only format it.

Its text quotes the model, so each renderer escapes all of it.
"""
