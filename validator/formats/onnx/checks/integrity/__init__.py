"""Is this a whole, well-formed model with all its data?"""
