#!/usr/bin/env bash
# Run both levels in the built image as a cluster would: read-only, with no network, as an
# ordinary user, with no writable home or /tmp.
set -euo pipefail
# shellcheck source=container/common.sh
source "$(dirname "$0")/common.sh"

data=$(mktemp -d)
trap '[[ -z ${RESULTS:-} ]] || cp -R "$data/out" "$RESULTS"; clean' EXIT
mkdir "$data"/{in,out,empty,host,host/numpy}
cp container/checks.py "$data/host/"
echo 'raise SystemExit("The host PYTHONPATH reached the app.")' >"$data/host/numpy/__init__.py"
chmod -R a+rX "$data"
chmod a+w "$data"/{in,out}
input_mode=rw

if [[ $ENGINE == docker ]]; then
    contained() {
        docker run --rm --read-only --network none --user 12345:12345 \
            --volume "$data/in:/in:$input_mode" --volume "$data/out:/out" \
            --volume "$data/host:/host:ro" "$@"
    }
    app() { contained --env PYTHONPATH=/host "$IMAGE" "$@"; }
    inside() { contained --entrypoint "$1" "$IMAGE" "${@:2}"; }
    clean() {
        input_mode=rw inside find /in /out -mindepth 1 -delete
        rm -rf "$data"
    }
else
    # Apptainer looks its user up, so root becomes nobody, not a made-up number.
    as_user=()
    ((EUID)) || as_user=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
    as_user+=(env HOME="$data/empty" apptainer --silent)
    image=$data/unpacked/image
    contained() {
        (cd "$data/empty" && "${as_user[@]}" "$1" \
            --containall --cleanenv --no-home --net --network none --pwd / \
            --bind "$data/empty:/tmp:ro,$data/empty:/var/tmp:ro,$data/host:/host:ro" \
            --bind "$data/in:/in:$input_mode,$data/out:/out" "${@:2}")
    }
    app() { contained run --env PYTHONPATH=/host "$image" "$@"; }
    inside() { contained exec "$image" "$@"; }
    clean() { rm -rf "$data"; }
    contained run --unsquash "$WORK/$IMAGE.sif" --version
    # --unsquash would unpack it for each call, and leave the user the owner of its files.
    mkdir -m 777 "$data/unpacked"
    (cd "$data" && "${as_user[@]}" build --disable-cache --sandbox "$image" "$WORK/$IMAGE.sif")
    ((EUID)) || chown -hR 0:0 "$image"
fi

app --version
inside python /host/checks.py before
input_mode=ro
app /in/fmriprep /out participant
app /in/fmriprep /out group
inside python /host/checks.py after
echo "The image passed under $ENGINE."
