#!/bin/bash
# Installs the latest commit in a new environment, from a wheel and then from a git URL, and runs
# the demo from a folder with files that are named like two of our layers.
#
#   benchmarks/fresh_install.sh [other requirements, such as torch==2.13.0]
set -euo pipefail

url=git+file://localhost$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH
python3 -m venv venv
export PATH=$folder/venv/bin:/usr/bin:/bin SHARDFUSE_CACHE_DIR=$folder/cache
for name in launch ir; do echo "raise SystemExit('imported the wrong $name')" >"$name.py"; done

echo "== From a wheel, with no extra"
pip wheel -q --no-deps "$url"
pip install -q "$@" shardfuse-*.whl
timeout 300 shardfuse run -n 2 -m shardfuse demo

echo "== From a git URL, with MPICH"
pip uninstall -q -y shardfuse
pip install -q "shardfuse[mpich] @ $url"
timeout 300 shardfuse run -n 2 -m shardfuse demo
shardfuse doctor
