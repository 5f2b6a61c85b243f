name: A stand-in for actions/upload-artifact
description: Copies a file, or the contents of a folder, to a folder that all jobs see.
inputs:
  name: {description: The artifact}
  path: {description: One file or folder}
  overwrite: {description: Ignored}
runs:
  using: composite
  steps:
    - shell: bash
      env:
        NAME: ${{ inputs.name }}
        FROM: ${{ inputs.path }}
      run: |
        mkdir -p "$STAND_INS/artifacts/$NAME"
        if [ -d "$FROM" ]; then FROM=$FROM/.; fi
        cp -r "$FROM" "$STAND_INS/artifacts/$NAME"
