"""Step 1: did the tokenizer, configs and other side files come along unchanged?"""
