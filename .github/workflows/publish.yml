name: Publish the image

# Set the repository variable IMAGE to the image's full name in GitHub's container registry, in lower case.

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions: {}

jobs:
  image:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Build and test
        run: ENGINE=docker scripts/test-container.sh
      - name: The tag is the program's version
        run: test "$(docker run --rm localhost/quantvet-test --version)" = "quantvet ${GITHUB_REF_NAME#v}"
      - name: Push the image that was tested
        env:
          IMAGE: ${{ vars.IMAGE }}
          TOKEN: ${{ github.token }}
        run: |
          : "${IMAGE:?set the repository variable IMAGE}"
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          image="$IMAGE:$GITHUB_REF_NAME"
          docker tag localhost/quantvet-test "$image"
          docker push "$image"
