"""quantvet: is this file a faithful quantization of that one?"""
