name: A stand-in for actions/setup-python
description: Gives the Python of the tests. Its new environments are all one, so that packages are installed once.
inputs:
  python-version: {description: Ignored}
  update-environment: {description: Ignored}
outputs:
  python-path:
    description: The program
    value: ${{ steps.find.outputs.path }}
runs:
  using: composite
  steps:
    - id: find
      shell: bash
      run: |
        mkdir -p "$STAND_INS/bin"
        cat > "$STAND_INS/bin/python" <<'END'
        #!/bin/bash
        [ -d "$STAND_INS/venv" ] || "$REAL_PYTHON" "${@:1:$#-1}" "$STAND_INS/venv"
        ln -sfn "$STAND_INS/venv" "${!#}"
        END
        chmod +x "$STAND_INS/bin/python"
        echo "path=$STAND_INS/bin/python" >> "$GITHUB_OUTPUT"
