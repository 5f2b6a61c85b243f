# Splits the pairs over three runners by size, then publishes one report. A shard that left no report fails it.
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
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: OWNER/quantvet@main
        with:
          shard: ${{ matrix.shard }}/3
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
      - uses: OWNER/quantvet@main
        with:
          reports: shards
