#!/usr/bin/env bash
# Sets up .venv/, trains a small π0.5 on two ranks, and evaluates it in Meta-World. Arguments go to `train`.
# Run again, it continues where it stopped. Delete outputs/quickstart/ to start afresh.
# RUN names another folder, and EPISODES another number of episodes of each task.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/setup.sh metaworld
run="${RUN:-outputs/quickstart}"

resume=(--no-resume)
[ -e "$run/run.json" ] && resume=(--resume)
paddle-embodied train --nproc 2 -c examples/quickstart.yaml --output-dir "$run" "${resume[@]}" "$@"

rm -rf "$run/eval"
if ensure_rendering; then
  OMP_NUM_THREADS=1 LP_NUM_THREADS=1 paddle-embodied eval "$run" --benchmark metaworld --output-dir "$run/eval" \
    --workers 2 --episodes "${EPISODES:-10}" --steps 1  # these tasks have one right move, which one step finds best
else
  echo "Meta-World cannot render here. To watch the robot, run this and start again: sudo apt-get install $gl_packages"
  paddle-embodied eval "$run" --benchmark open-loop --output-dir "$run/eval"
fi
