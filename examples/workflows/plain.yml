# Finds every model, pairs each with its source, comments on the pull request, and keeps the HTML report.
# On GitHub Enterprise Server the artifact actions work only as v3.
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
      - id: quantvet
        uses: OWNER/quantvet@main
      - if: ${{ !cancelled() && steps.quantvet.outputs.html-path }}
        uses: actions/upload-artifact@v7
        with:
          name: quantvet-html
          path: ${{ steps.quantvet.outputs.html-path }}
