"""The GitHub Action: its inputs, the runner's files, and the API."""
