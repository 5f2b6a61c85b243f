#!/usr/bin/env bash
# tag-release.sh TAG IMAGE: adds two commits to the current branch, and tags the first.
# In that one action.yml runs the prebuilt IMAGE. The second goes back to building the Dockerfile.
# `pre-commit autoupdate` finds only the tags that the default branch can reach, so a release must lie on it.
set -euo pipefail
tag=$1
image=$2

commit() {
    git -c user.name='github-actions[bot]' -c user.email='github-actions[bot]@users.noreply.github.com' \
        commit --quiet --all --message "$1"
}

git symbolic-ref --quiet HEAD >/dev/null || { echo "A release is made on a branch." >&2; exit 1; }
git diff --quiet HEAD || { echo "Commit the changes first." >&2; exit 1; }
grep -qx '  image: Dockerfile' action.yml

sed -i "s|^  image: Dockerfile\$|  image: docker://$image|" action.yml
sed -i "s|^## Unreleased\$|## ${tag#v}|" CHANGELOG.md
# From now on, what people copy names this release.
git ls-files -z README.md 'docs/*.md' 'examples/workflows/*.yml' |
    xargs -0 sed -Ei "s#(/quantvet(/composite)?@|^ +rev: )(main|v[0-9][0-9.]*)#\\1$tag#"
commit "Release $tag"
git tag "$tag"

git checkout --quiet HEAD^ -- action.yml
commit "Build the image from the Dockerfile again"
