#!/usr/bin/env bash
# Installs the committed tree into an empty environment outside the checkout. There it trains on two ranks, exports,
# serves and packs. PYTHON picks the interpreter, and NO_COMPILER=1 hides the compilers.
#
#     bash tools/check_install.sh wheel|sdist|git
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
case "${1:-}" in
  wheel | sdist)
    git clone -q "$checkout" source
    "${PYTHON:-python3}" -m venv builder && builder/bin/pip install -q build
    builder/bin/python -m build "--$1" --outdir built source >build.log 2>&1 || { cat build.log && exit 1; }
    rm -rf source
    package="$(echo "$work"/built/*)"
    ;;
  git) package="git+file://$checkout" ;;
  *) echo "Give wheel, sdist or git." >&2 && exit 2 ;;
esac

if [ -n "${NO_COMPILER:-}" ]; then
  mkdir programs
  for name in git sh cat grep rm sleep timeout uname; do ln -s "$(command -v $name)" programs/; done
  PATH="$work/programs"
  unset CXX CC
fi
export PATH="$work/env/bin:$PATH" PADDLE_EMBODIED_CACHE="$work/cache"
unset PYTHONPATH
pip install -q --disable-pip-version-check --no-compile "$package"

timeout -s KILL 600 paddle-embodied train --nproc 2 --sharding-stage 3 --model-name pi05_tiny --dataset-format dummy \
  --train-iters 3 --output-dir run >train.log 2>&1 || { cat train.log && exit 1; }
[ "$(grep -c "No C++ kernels" train.log)" = "$([ -n "${NO_COMPILER:-}" ] && echo 1 || echo 0)" ] || { cat train.log && exit 1; }
paddle-embodied export run --out export

paddle-embodied serve export --port 0 >serve.log 2>&1 &
for _ in {1..120}; do url="$(grep -so 'ws://[0-9.:]*' serve.log)" && break || sleep 1; done
python - "$url" <<'END' || { cat serve.log && exit 1; }
import sys
import numpy as np
from paddle_embodied.serving.client import PolicyClient

with PolicyClient(sys.argv[1]) as policy:
    images = dict.fromkeys(policy.metadata["robots"]["dummy"]["cameras"], np.zeros((64, 64, 3), np.uint8))
    assert policy.infer({"images": images, "state": np.zeros(8), "prompt": "open"})["actions"].shape == (10, 7)
END

echo '{"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]}' >rows.jsonl
echo rows.jsonl >list.txt
paddle-embodied pack --model-path builtin --input-list list.txt --output packs.jsonl >/dev/null
grep -q packed_samples packs.jsonl
echo "The $1 install works on $(python --version)${NO_COMPILER:+, with no compiler}."
