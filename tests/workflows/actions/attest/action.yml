name: A stand-in for actions/attest
description: Keeps what it is asked to sign.
inputs:
  subject-checksums: {description: As sha256sum writes them}
  predicate-type: {description: A URI}
  predicate-path: {description: A JSON file}
runs:
  using: composite
  steps:
    - shell: bash
      env:
        CHECKSUMS: ${{ inputs.subject-checksums }}
        PREDICATE: ${{ inputs.predicate-path }}
      run: |
        mkdir -p "$STAND_INS/artifacts/signed"
        cp "$CHECKSUMS" "$PREDICATE" "$STAND_INS/artifacts/signed"
