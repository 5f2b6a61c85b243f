rules:
  unpinned-uses:
    config:
      policies:
        # GitHub's own actions, and this one in the examples, go by tag. Anyone else's needs a commit hash.
        actions/*: ref-pin
        github/*: ref-pin
        OWNER/quantvet/*: ref-pin
  self-repository:
    # actionlint 1.7.12 refuses `uses: $/`, and checks the inputs of `uses: ./`.
    ignore: [demo.yml]
