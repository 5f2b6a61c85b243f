"""Step 3: are header and signature the same, apart from what quantization requires?"""
