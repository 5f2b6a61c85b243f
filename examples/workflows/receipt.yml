# Checks a model on the default branch, and has GitHub sign the receipt. Whoever downloads the model runs:
#   gh attestation verify receipt.json --repo YOU/REPOSITORY --predicate-type urn:quantvet:receipt:v1
#   quantvet verify receipt.json
# The first shows which workflow wrote the receipt, and the second that these are the files that it checked.
name: Receipt

on:
  push:
    branches: [main]

permissions: {}

jobs:
  receipt:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      id-token: write # the signature
      attestations: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          lfs: true
      - id: check
        uses: OWNER/quantvet@main
        with:
          quantized-model-path: int8/model.onnx
          source-model-path: fp32/model.onnx
          receipt: int8/receipt.json
          comment: never
      - name: A partial check is not signed
        if: steps.check.outputs.status != 'success'
        run: exit 1
      - name: Take the receipt apart, and make it a subject too
        working-directory: int8
        run: |
          jq .predicate receipt.json > "$RUNNER_TEMP/predicate.json"
          jq --raw-output '.subject[] | "\(.digest.sha256)  \(.name)"' receipt.json > "$RUNNER_TEMP/checksums.txt"
          sha256sum receipt.json >> "$RUNNER_TEMP/checksums.txt"
      - uses: actions/attest@v4
        with:
          subject-checksums: ${{ runner.temp }}/checksums.txt
          predicate-type: urn:quantvet:receipt:v1
          predicate-path: ${{ runner.temp }}/predicate.json
      - uses: actions/upload-artifact@v7
        with:
          name: int8
          path: int8
