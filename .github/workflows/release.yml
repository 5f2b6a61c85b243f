name: Release

# Releases the version in validator/version.py: publishes its image, and tags a commit whose action.yml names that
# image. Users of the tag then pull the image, and build nothing. The branch itself keeps `image: Dockerfile`.

on: workflow_dispatch

permissions: {}

jobs:
  release:
    runs-on: ubuntu-latest
    permissions:
      contents: write # the tag
      packages: write
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Build and test
        run: ENGINE=docker scripts/test-container.sh
      - name: Push the image that was tested, and tag the release
        env:
          # The image's full name in GitHub's container registry, in lower case.
          IMAGE: ${{ vars.IMAGE }}
          GH_TOKEN: ${{ github.token }}
        run: |
          : "${IMAGE:?set the repository variable IMAGE}"
          version=$(docker run --rm localhost/quantvet-test --version)
          tag=v${version##* }
          gh auth setup-git
          if git ls-remote --exit-code --tags origin "$tag"; then
            echo "::error::$tag is released already. Raise the version in validator/version.py."
            exit 1
          fi
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker tag localhost/quantvet-test "$IMAGE:$tag"
          docker push "$IMAGE:$tag"
          scripts/tag-release.sh "$tag" "$(docker inspect --format '{{index .RepoDigests 0}}' "$IMAGE:$tag")"
          git push origin "$tag"
