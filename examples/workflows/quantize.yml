# The quantized model is made in the job, checked against its source, run beside it, and only then kept.
# On GitHub Enterprise Server the artifact actions work only as v3.
name: Quantize

on: pull_request

permissions: {}

# An older run that finished later would overwrite the comment.
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  quantize:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install onnx onnx-ir onnxruntime sympy
      - name: Quantize
        shell: python
        run: |
          import os
          from onnxruntime.quantization import quantize_dynamic

          os.makedirs("int8", exist_ok=True)
          quantize_dynamic("fp32/model.onnx", "int8/model.onnx", nodes_to_exclude=["/head/MatMul"])
      - name: Bring the tokenizer and the configs along
        run: rsync --archive --exclude '*.onnx*' fp32/ int8/
      - uses: OWNER/quantvet@main
        with:
          quantized-model-path: int8/model.onnx
          source-model-path: fp32/model.onnx
          quant-config: '{"nodes_to_exclude": ["/head/MatMul"]}'
          run: true
      - uses: actions/upload-artifact@v7
        with:
          name: int8
          path: int8
