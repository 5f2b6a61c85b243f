"""Step 4: what is in the model, and did quantization run?"""
