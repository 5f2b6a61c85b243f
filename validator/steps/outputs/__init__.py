"""The `outputs` step: do both models compute the same thing?"""
