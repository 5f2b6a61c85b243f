"""What is done with saved reports: comparing with a baseline, and merging shards."""
