#!/usr/bin/env bash
# Install the committed code as a wheel and from its git URL, each into a clean environment
# outside the checkout, and run the demo there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
"$python" -m pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -rf source

for package in dist/*.whl "git+file://$checkout"; do
    echo "Installing $package"
    "$python" -m venv environment
    environment/bin/pip install --quiet --no-compile \
        --constraint "$checkout/constraints.txt" "$package"
    environment/bin/bids-ecgcn-tools demo demo
    test -s demo/bids_ecgcn/group_main.html
    rm -rf environment demo
done
echo "Both installs ran the demo."
