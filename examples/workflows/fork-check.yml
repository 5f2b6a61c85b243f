# Pull requests from forks, part 1. Their token cannot comment, so the report is saved for fork-comment.yml.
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
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - id: quantvet
        uses: OWNER/quantvet@main
        with:
          comment: never
      - if: ${{ !cancelled() && steps.quantvet.outputs.json-path }}
        uses: actions/upload-artifact@v7
        with:
          name: quantvet-report
          path: ${{ steps.quantvet.outputs.json-path }}
