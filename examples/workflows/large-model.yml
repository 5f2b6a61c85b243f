# Checks a model on the Hub that is larger than a runner's disk. Each of four runners streams a quarter of the tensors
# and stores none; a last job publishes the report that one runner would have given.
# Each part is `partial` by itself, and a part that left no report fails the merge: the verdict is the job `report`'s.
# On GitHub Enterprise Server the artifact actions work only as v3; leave out `overwrite` and `pattern` there.
name: quantvet

on:
  workflow_dispatch:
    inputs:
      model:
        description: Such as hf://ORG/Model-GGUF@COMMIT/model-Q4_K_M.gguf
        required: true
      source:
        description: Such as hf://ORG/Model@COMMIT
        required: true

permissions: {}

jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: OWNER/quantvet@main
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        with:
          quantized-model-path: ${{ inputs.model }}
          source-model-path: ${{ inputs.source }}
          stream: true
          tensor-shard: ${{ matrix.shard }}/4
          comment: never
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: quantvet-${{ matrix.shard }}
          path: validation_report.json
          overwrite: true

  report:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: quantvet-*
          path: shards
      - uses: OWNER/quantvet@main
        with:
          reports: shards
          comment: never
