# Models in Git LFS. Without `lfs: true` the checkout holds pointers, which fail as file_lfs_pointer.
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
          lfs: true
      - uses: OWNER/quantvet@v0.1.0
        with:
          changed-only: true
          comment: failure
