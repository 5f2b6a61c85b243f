# Models in Git LFS. The checkout holds pointers, and only the files of the pairs that changed are fetched.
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
          fetch-depth: 2 # the merge commit, and the base branch as its first parent
      - name: Fetch the pairs that will be checked
        shell: bash
        env:
          GH_TOKEN: ${{ github.token }}
          PACKAGE: quantvet[gguf,hub] @ git+https://github.com/OWNER/quantvet@main
        run: |
          gh auth setup-git
          git lfs install --local
          workflow=${GITHUB_WORKFLOW_REF#*/*/}
          if git diff --quiet HEAD^ -- "${workflow%@*}"; then
            files=$(pipx run --spec "$PACKAGE" quantvet list --changed-since HEAD^ --format files)
            # --include takes globs between commas, so a comma or a bracket in a name becomes a wildcard.
            if [ -n "$files" ]; then git lfs pull --include "$(tr ',[]' '?' <<< "$files" | paste -s -d ,)"; fi
          else
            git lfs pull # when its own workflow changes, the Action checks every model
          fi
      - uses: OWNER/quantvet@main
        with:
          changed-only: true
          comment: failure
