#!/usr/bin/env bash
# Sets up .venv/, then runs ruff, mypy and pytest. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/setup.sh dev,metaworld,pusht,tensorboard
# Without its dependencies, which pin NumPy 1.
python -c 'import openpi_client' 2>/dev/null || pip install -q --disable-pip-version-check --no-deps openpi-client==0.1.2
# Likewise. Its OpenCV needs a display, and would overwrite ours.
python -c 'import gym_pusht' 2>/dev/null || pip install -q --disable-pip-version-check --no-deps gym-pusht==0.1.8
ensure_rendering || echo "Meta-World's test is skipped. For it, run: sudo apt-get install $gl_packages"
ruff check .
ruff format --check -q .
mypy
# The tests start hundreds of processes, which would each compile the package where PYTHONDONTWRITEBYTECODE is set.
python -m compileall -q paddle_embodied
OMP_NUM_THREADS=1 LP_NUM_THREADS=1 pytest -q -n 2 --dist loadfile --no-loadscope-reorder "$@"
