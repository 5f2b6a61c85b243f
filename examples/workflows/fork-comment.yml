# Pull requests from forks, part 2. It has to be on the default branch, and only posts: require part 1's check.
# On GitHub Enterprise Server the artifact actions work only as v3, which cannot read another run. There, download
# with `gh run download RUN_ID --name quantvet-report --dir untrusted`.
name: quantvet comment

# Nothing of the fork is checked out or run. Its report is read as data, and the commit picks the pull request.
on: # zizmor: ignore[dangerous-triggers]
  workflow_run:
    workflows: [quantvet]
    types: [completed]

permissions: {}

jobs:
  comment:
    if: github.event.workflow_run.event == 'pull_request' && github.event.workflow_run.conclusion != 'cancelled'
    runs-on: ubuntu-latest
    permissions:
      actions: read
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: quantvet-report
          path: untrusted
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - uses: OWNER/quantvet@main
        # A failed report exits with 1, which part 1 has shown already.
        continue-on-error: true
        with:
          reports: untrusted/validation_report.json
