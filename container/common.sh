# shellcheck shell=bash
# What build.sh and test.sh share. Each setting can be given in the environment, or to make.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

: "${IMAGE:=bids_ecgcn}"
: "${WORK:=/var/tmp/bids_ecgcn-image}" # Without Docker: the layers, and the Apptainer image
: "${ENGINE:=$(docker info >/dev/null 2>&1 && echo docker || echo apptainer)}"

fail() {
    echo "Error: $*" >&2
    exit 1
}

case $ENGINE in
docker) ;;
apptainer) command -v apptainer >/dev/null || fail "Start Docker, or install apptainer." ;;
*) fail "ENGINE is docker or apptainer, not $ENGINE." ;;
esac
