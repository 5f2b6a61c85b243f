"""The one judge of weights. It imports no format."""
