#!/usr/bin/env bash
# Builds the image, and runs a passing and a failing pair through its entrypoint as GitHub's runner does.
#
# ENGINE=buildah (the default) needs root, buildah, debootstrap and crun, but no daemon and no registry: it makes a
# Debian base and keeps it in CONTAINER_CACHE. That base trusts this host's certificates, so never publish it.
# ENGINE=docker builds on the Dockerfile's own base.
set -euo pipefail
cd "$(dirname "$0")/.."

engine=${ENGINE:-buildah}
cache=${CONTAINER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/quantvet-container}
image=localhost/quantvet-test
work=$(mktemp -d)
container=

die() { echo "test-container: $*" >&2; exit 1; }
store() { BUILDAH_ISOLATION=chroot buildah --root "$cache/store" --runroot "$cache/run" --storage-driver vfs "$@"; }
# Passes on each instruction of the build, after the seconds that it took.
time_steps() {
    local line step='' started=$SECONDS
    while IFS= read -r line; do
        case $line in *"STEP "* | *COMMIT*) ;; *) continue ;; esac
        if [ -n "$step" ]; then printf '%4d s  %.100s\n' $((SECONDS - started)) "$step"; fi
        step=$line started=$SECONDS
    done
    printf '%4d s  %.100s\n' $((SECONDS - started)) "$step"
}
clean() {
    if [ -n "$container" ]; then store rm "$container" >/dev/null && store rmi "$image" >/dev/null; fi
    rm -rf "$work"
}
trap clean EXIT

make_base() {
    local certificates=/etc/ssl/certs/ca-certificates.crt root=$cache/rootfs scratch
    if [ ! -e "$root.done" ]; then
        rm -rf "$root"
        debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$root" >/dev/null
        touch "$root.done"
    fi
    rm -f "$root"/var/cache/apt/archives/*.deb
    cp "$certificates" "$root$certificates"
    scratch=$(store from scratch)
    store add --quiet "$scratch" "$root" /
    store config --env "PIP_CERT=$certificates" --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$scratch"
    store commit --quiet --rm "$scratch" localhost/quantvet-base >/dev/null
    rm -rf "$root" "$root.done"
}

case $engine in
buildah)
    for tool in buildah debootstrap; do
        command -v $tool >/dev/null || die "install buildah, debootstrap and crun, or set ENGINE=docker"
    done
    [ "$(id -u)" = 0 ] || die "buildah needs root here; use sudo, or set ENGINE=docker"
    mkdir -p "$cache"
    store inspect --type image localhost/quantvet-base >/dev/null 2>&1 || make_base
    store build --pull=never --build-arg BASE_IMAGE=localhost/quantvet-base --tag "$image" . | time_steps
    container=$(store from --pull=never "$image")
    # `buildah run` ignores the entrypoint.
    mapfile -t entrypoint < <(store inspect --type image \
        --format '{{range .OCIv1.Config.Entrypoint}}{{println .}}{{end}}' "$image" | grep .)
    as_action() { store run --workingdir /github/workspace "$@" "$container" -- "${entrypoint[@]}"; }
    inside() { store run "$container" -- "$@"; }
    size=$(store images --format '{{.Size}}' "$image")
    ;;
docker)
    docker build --tag "$image" .
    as_action() { docker run --rm --network none --workdir /github/workspace "$@" "$image"; }
    inside() { docker run --rm --network none --entrypoint "$1" "$image" "${@:2}"; }
    size=$(docker images --format '{{.Size}}' "$image")
    ;;
*) die "ENGINE is $engine, not buildah or docker" ;;
esac

# expect FOLDER EXIT_CODE OK: checks examples/demo/FOLDER. There is no token and no event, so no API is called.
expect() {
    local files=$work/$1/files workspace=$work/$1/workspace code=0
    mkdir -p "$files" "$workspace"
    touch "$files/output" "$files/summary"
    cp -R examples/demo/fp32 "examples/demo/$1" "$workspace"
    # On a runner the files belong to a user other than the container's root.
    if [ "$(id -u)" = 0 ]; then chown -R 1001 "$work/$1"; fi
    as_action --volume "$workspace:/github/workspace" --volume "$files:/github/file_commands" \
        --env GITHUB_ACTIONS=true --env GITHUB_WORKSPACE=/github/workspace \
        --env GITHUB_OUTPUT=/github/file_commands/output --env GITHUB_STEP_SUMMARY=/github/file_commands/summary \
        --env "INPUT_QUANTIZED-MODEL-PATH=$1/model.onnx" --env INPUT_SOURCE-MODEL-PATH=fp32/model.onnx \
        --env INPUT_RUN=true --env INPUT_COMMENT=never >"$work/log" 2>&1 || code=$?
    [ "$code" = "$2" ] || { cat "$work/log"; die "$1 exited with $code, not $2"; }
    grep -qx "ok=$3" "$files/output" || die "$1 did not set the output ok=$3"
    grep -q "Step 4: fuzzy" "$files/summary" || die "$1 wrote no job summary"
    [ -n "$(find "$workspace/validation_report.json" -user "$(stat -c %u "$workspace")")" ] ||
        die "$1 left no JSON report that the workspace's owner owns"
    grep -q "<svg" "$workspace/validation_report.html" || die "$1 left no HTML report"
    echo "$1: $(head -n 1 "$files/summary")"
}

expect int8 0 true
grep -qx status=success "$work/int8/files/output" || die "some step could not do its work in the image"
expect broken 1 false
inside quantvet self-test | tail -n 1
inside git --version
inside python -c "import gguf, github, rich.progress, tokenizers; from huggingface_hub import snapshot_download"
echo "The image works, and takes $size."
