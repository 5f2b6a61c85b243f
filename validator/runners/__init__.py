"""Tokens or arrays in, outputs out: onnxruntime, transformers and llama.cpp, each in a child process.

Nothing here knows a format or makes a finding.
"""
