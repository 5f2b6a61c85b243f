name: Publish the image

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
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          image="ghcr.io/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME"
          docker tag localhost/quantvet-test "$image"
          docker push "$image"
