# Keeps the default branch's findings as code scanning alerts. A private repository needs GitHub Code Security.
name: quantvet alerts

on:
  push:
    branches: [main]

permissions: {}

jobs:
  check:
    runs-on: ubuntu-latest
    permissions:
      actions: read # upload-sarif needs it in a private repository
      contents: read
      security-events: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - id: quantvet
        uses: OWNER/quantvet@main
        with:
          sarif: true
          comment: never
      - if: ${{ !cancelled() && steps.quantvet.outputs.sarif-path }}
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: ${{ steps.quantvet.outputs.sarif-path }}
