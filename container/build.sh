#!/usr/bin/env bash
# Build the Dockerfile with Docker or, where there is none, with buildah and no registry.
set -euo pipefail
# shellcheck source=container/common.sh
source "$(dirname "$0")/common.sh"

version=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' bids_ecgcn/__init__.py)
options=()
names=(--tag "$IMAGE" --label "org.opencontainers.image.version=$version")
if revision=$(git rev-parse HEAD 2>/dev/null); then
    names+=(--label "org.opencontainers.image.revision=$revision")
fi

# A build sees only the checkout, so outside folders are copied into it.
stage() {
    mkdir -p "build/inputs/$1"
    cp -RLp "$2/." "build/inputs/$1"
    options+=(--build-arg "$1=build/inputs/$1")
}

bootstrap_base() {
    local root=$WORK/base container
    rm -rf "$root"
    debootstrap --variant=minbase bookworm "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
    rm -f "$root"/var/cache/apt/archives/*.deb
    # A site's package mirror may have a certificate of the site's own.
    if [[ -d /usr/local/share/ca-certificates ]]; then
        cp -RL /usr/local/share/ca-certificates "$root/usr/local/share/"
    fi
    container=$(buildah from scratch)
    buildah add "$container" "$root" /
    buildah commit --rm "$container" "$BASE_IMAGE"
    rm -rf "$root"
}

# Where overlay mounts are not allowed, STORAGE_DRIVER=vfs works, but copies every layer whole.
buildah() {
    local driver=${STORAGE_DRIVER:-overlay}
    command buildah --root "$WORK/$driver" --runroot "$WORK/run" --storage-driver "$driver" "$@"
}

build_without_docker() {
    export BUILDAH_ISOLATION=chroot
    mkdir -p "$WORK"
    if [[ -z ${BASE_IMAGE:-} ]]; then
        BASE_IMAGE=localhost/bids_ecgcn-base
        buildah inspect --type image "$BASE_IMAGE" >/dev/null 2>&1 || bootstrap_base
    fi
    options+=(--pull-never --layers --build-arg "BASE_IMAGE=$BASE_IMAGE")
    # A tag keeps the slow stage when the rest is pruned.
    buildah bud "${options[@]}" --target dependencies --tag "$IMAGE-dependencies" .
    buildah bud "${options[@]}" "${names[@]}" .
    rm -f "$WORK/image.tar"
    buildah push "$IMAGE" "docker-archive:$WORK/image.tar"
    buildah rmi --prune >/dev/null
    apptainer build --force --disable-cache --mksquashfs-args "-comp gzip -Xcompression-level 1" \
        "$WORK/$IMAGE.sif" "docker-archive:$WORK/image.tar"
    rm "$WORK/image.tar"
    echo "Built $WORK/$IMAGE.sif"
}

rm -rf build/inputs
if [[ -n ${ATLASES:-} ]]; then
    stage ATLASES "$ATLASES"
    options+=(--build-arg BIDS_ECGCN_OFFLINE=1 --build-arg "ATLAS_NAMES=${ATLAS_NAMES:-Yeo114}")
elif [[ -n ${ATLAS_NAMES:-} ]]; then
    options+=(--build-arg "ATLAS_NAMES=$ATLAS_NAMES")
fi
[[ -z ${TEMPLATEFLOW:-} ]] || stage TEMPLATEFLOW "$TEMPLATEFLOW"
if [[ -n ${WHEELS:-} ]]; then
    stage WHEELS "$WHEELS"
    if compgen -G "build/inputs/WHEELS/torch-*.whl" >/dev/null; then
        : "${TORCH_INDEX_URL:=file:///wheels}"
    fi
fi
for name in CUDA PIP_INDEX_URL TORCH_INDEX_URL; do
    [[ -z ${!name:-} ]] || options+=(--build-arg "$name=${!name}")
done

if [[ $ENGINE == docker ]]; then
    [[ -z ${BASE_IMAGE:-} ]] || options+=(--build-arg "BASE_IMAGE=$BASE_IMAGE")
    docker build "${names[@]}" ${options[@]+"${options[@]}"} .
else
    build_without_docker
fi
