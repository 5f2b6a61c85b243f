"""GitHub's Markdown: the pull request comment, and the full report that adds each step's detail to it."""
