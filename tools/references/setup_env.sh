#!/usr/bin/env bash
# Makes the environment of the PyTorch references (3.5 GB) and prints its Python. Needs micromamba.
# Only the scripts in this folder and the benchmarks use it; the tests read their stored outputs.
set -euo pipefail
prefix="${PADDLE_EMBODIED_REFERENCE_ENV:-${XDG_CACHE_HOME:-$HOME/.cache}/paddle_embodied/reference-env}"
if [ ! -d "$prefix/extra" ]; then
  micromamba create -y -q -p "$prefix" -c conda-forge python=3.12 pip 'pytorch=2.10=cpu*' 'torchvision=0.25=cpu*' \
    'torchcodec=0.10=cpu*' 'numpy<2.3' 'setuptools<82'
  "$prefix/bin/pip" install -q 'lerobot[training,pi,groot,xvla,fastwam,lingbot_va,cosmos3,diffusion,pusht]==0.7.1' num2words
  "$prefix/bin/pip" install -q --no-deps --target "$prefix/extra" vllm-omni==0.30.0 \
    hydra-core==1.3.8 omegaconf==2.4.0 antlr4-python3-runtime==4.9.3 ftfy==6.3.1 wcwidth==0.9.6
fi >&2
echo "$prefix/bin/python"
