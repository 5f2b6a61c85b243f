"""Do both models compute the same thing?"""
