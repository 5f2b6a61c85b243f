name: The Action on the bundled models

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  container:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: A sound model passes
        uses: ./
        with:
          quantized-model-path: examples/demo/int8/model.onnx
          source-model-path: examples/demo/fp32/model.onnx
          run: true
          comment: always
      - name: A broken model fails
        id: broken
        continue-on-error: true
        uses: ./
        with:
          quantized-model-path: examples/demo/broken/model.onnx
          source-model-path: examples/demo/fp32/model.onnx
          comment: never
      - name: It failed for its findings
        if: steps.broken.outcome != 'failure' || !(steps.broken.outputs.error-count > 0)
        run: exit 1

  composite:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: A sound model passes
        uses: ./composite
        with:
          quantized-model-path: examples/demo/int8/model.onnx
          source-model-path: examples/demo/fp32/model.onnx
          run: true
          comment: never
      - name: A broken model fails
        id: broken
        continue-on-error: true
        uses: ./composite
        with:
          quantized-model-path: examples/demo/broken/model.onnx
          source-model-path: examples/demo/fp32/model.onnx
          comment: never
      - name: It failed for its findings
        if: steps.broken.outcome != 'failure' || !(steps.broken.outputs.error-count > 0)
        run: exit 1
