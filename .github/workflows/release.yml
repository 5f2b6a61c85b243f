name: Release

# Releases the version in validator/version.py: publishes its image and its wheels, and tags a commit on this branch
# whose action.yml names that image. Users of the tag then pull the image, and build nothing.

on: workflow_dispatch

permissions: {}

jobs:
  release:
    runs-on: ubuntu-latest
    permissions:
      contents: write # the two commits, the tag and the wheels
      packages: write
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build the wheels
        run: |
          pip install hatchling ziglang
          for platform in $(python -c 'from hatch_build import PLATFORMS; print(*PLATFORMS)'); do
            QUANTVET_PLATFORM=$platform python -m hatchling build --target wheel
          done
          CC=false python -m hatchling build --target wheel
      - name: Build and test the image
        run: ENGINE=docker scripts/test-container.sh
      - name: Push the image that was tested, and tag the release
        env:
          # The image's full name in GitHub's container registry, in lower case.
          IMAGE: ${{ vars.IMAGE }}
          GH_TOKEN: ${{ github.token }}
        run: |
          : "${IMAGE:?set the repository variable IMAGE}"
          tag=v$(python -m hatchling version)
          gh auth setup-git
          if git ls-remote --exit-code --tags origin "$tag"; then
            echo "::error::$tag is released already. Raise the version in validator/version.py."
            exit 1
          fi
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker tag localhost/quantvet-test "$IMAGE:$tag"
          docker push "$IMAGE:$tag"
          scripts/tag-release.sh "$tag" "$(docker inspect --format '{{index .RepoDigests 0}}' "$IMAGE:$tag")"
          git push --atomic origin HEAD "$tag"
          gh release create "$tag" dist/*.whl --verify-tag --notes "CHANGELOG.md says what is new."
