#!/usr/bin/env bash
# tag-release.sh TAG IMAGE: tags a commit on top of HEAD, and on no branch, whose action.yml runs the prebuilt IMAGE.
set -euo pipefail
tag=$1
image=$2

grep -qx '  image: Dockerfile' action.yml
git switch --quiet --detach
sed -i "s|^  image: Dockerfile\$|  image: docker://$image|" action.yml
git -c user.name='github-actions[bot]' -c user.email='github-actions[bot]@users.noreply.github.com' \
    commit --quiet --message "Release $tag" action.yml
git tag "$tag"
