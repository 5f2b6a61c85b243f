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
      # The command rather than the Action, which would annotate the base branch's faults as errors.
      - name: Check the base branch
        env:
          PACKAGE: quantvet[gguf,hub,run] @ git+https://github.com/OWNER/quantvet@main
        run: pipx run --spec "$PACKAGE" quantvet check --format json --output quantvet-baseline.json || true
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          clean: false
      - uses: OWNER/quantvet@main
        with:
          # A base branch without models leaves no report; then every error is new.
          baseline: ${{ hashFiles('quantvet-baseline.json') && 'quantvet-baseline.json' || '' }}
          fail-on: ${{ hashFiles('quantvet-baseline.json') && 'new' || 'any' }}
