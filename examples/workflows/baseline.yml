# Checks the base branch first, shows what the pull request changes, and fails only on errors that are new.
name: quantvet

on: pull_request

permissions: {}

# An older run that finished later would overwrite the comment.
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          ref: ${{ github.event.pull_request.base.sha }}
      - id: base
        name: Check the base branch
        uses: OWNER/quantvet@v0.1.0
        continue-on-error: true
        with:
          comment: never
          report-dir: quantvet-baseline
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          clean: false
      - uses: OWNER/quantvet@v0.1.0
        with:
          # A base branch without models leaves no report; then every error is new.
          baseline: ${{ steps.base.outputs.json-path }}
          fail-on: ${{ steps.base.outputs.json-path && 'new' || 'any' }}
