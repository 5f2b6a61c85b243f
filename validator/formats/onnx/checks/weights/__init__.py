"""Is each weight a faithful quantization of its source weight?"""
