#!/usr/bin/env bash
# Checks the workflows, the examples and both action files. Needs actionlint, zizmor and check-jsonschema on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

workflows=(.github/workflows/*.yml examples/workflows/*.yml)
actions=(action.yml composite/action.yml)

actionlint "${workflows[@]}"
check-jsonschema --quiet --builtin-schema vendor.github-workflows "${workflows[@]}"
check-jsonschema --quiet --builtin-schema vendor.github-actions "${actions[@]}"
zizmor --offline --quiet --strict-collection --config .github/zizmor.yml "${workflows[@]}" "${actions[@]}"
