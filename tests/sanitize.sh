#!/usr/bin/env bash
# Runs the tests that move data on a copy of the tree, built with AddressSanitizer and UBSan.
set -euo pipefail
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$(dirname "$0")/.."
cp -r groupcomm csrc _groupcomm_torch.py tests benchmarks pyproject.toml setup.py README.md LICENSE "$copy"
cd "$copy"

flags="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv"
CFLAGS="$flags" LDFLAGS="$flags" "${PYTHON:-python}" setup.py --quiet build_ext --inplace --force
ldd groupcomm/_native*.so | grep libasan

# CPython leaks at exit by design.
export ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH="$copy"
LD_PRELOAD="$(cc -print-file-name=libasan.so) $(cc -print-file-name=libstdc++.so)" \
    "${PYTHON:-python}" -m pytest -q -k "not 2_gib" \
    tests/unit/values tests/integration/{collectives,values,test_chaos.py} \
    tests/integration/runtime/test_{futures,operators,point_to_point,interruptions}.py \
    tests/integration/transport/test_{routes,tls}.py
