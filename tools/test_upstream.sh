#!/usr/bin/env bash
# Builds the PyTorch environment, and runs the tests that hand our files to other projects' own code. Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
python="$(bash tools/references/setup_env.sh)"
source tools/setup.sh dev
PADDLE_EMBODIED_REFERENCE_ENV="${python%/bin/python}" OMP_NUM_THREADS=1 pytest -q -n 2 -m upstream "$@"
