name: A stand-in for actions/download-artifact
description: Copies each artifact that fits into a folder of its name.
inputs:
  pattern: {description: A glob of names}
  path: {description: Where they go}
runs:
  using: composite
  steps:
    - shell: bash
      env:
        PATTERN: ${{ inputs.pattern }}
        TO: ${{ inputs.path }}
      run: |
        mkdir -p "$TO"
        cp -r "$STAND_INS"/artifacts/$PATTERN "$TO"
