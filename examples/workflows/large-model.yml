# Splits one large model over four runners by its tensors, then publishes the report that one runner would have given.
# Each part is `partial` by itself, and a part that left no report fails the merge: require the job `report`.
# On GitHub Enterprise Server the artifact actions work only as v3; leave out `overwrite` and `pattern` there.
name: quantvet

on: pull_request

permissions: {}

# An older run that finished later would overwrite the comment.
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  shard:
    runs-on: ubuntu-latest
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          lfs: true
      - uses: OWNER/quantvet@v0.2.0
        with:
          quantized-model-path: model-Q4_K_M.gguf
          source-model-path: checkpoint
          tensor-shard: ${{ matrix.shard }}/${{ strategy.job-total }}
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
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: quantvet-*
          path: shards
      - uses: OWNER/quantvet@v0.2.0
        with:
          reports: shards
