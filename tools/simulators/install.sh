#!/usr/bin/env bash
# Installs a simulator and our client, without Paddle, into .venv-NAME. Their pins conflict, so each gets its own.
#   bash tools/simulators/install.sh libero|maniskill|calvin
# Afterwards: source .venv-NAME/bin/activate
set -euo pipefail
cd "$(dirname "$0")/../.."
name="${1:-}"
case "$name" in libero | maniskill | calvin) ;; *) echo "usage: $0 libero|maniskill|calvin" >&2 && exit 2 ;; esac
venv="$PWD/.venv-$name"
"${PYTHON:-python3}" -m venv "$venv"
install() { PADDLE_EMBODIED_INSTALL=client "$venv/bin/pip" install -q "$@"; }
remember() { grep -qxF "$1" "$venv/bin/activate" || echo "$1" >>"$venv/bin/activate"; }

case "$name" in
libero)
  # PyTorch only reads the initial states. The 3D assets come from the Hugging Face hub on first use.
  install -e . torch==2.13.0 robosuite==1.4.0 bddl==1.0.1 'mujoco<3.9' easydict future matplotlib cloudpickle \
    gymnasium termcolor huggingface_hub h5py
  install --no-deps hf-libero==0.1.4
  remember 'export LIBERO_CONFIG_PATH="$VIRTUAL_ENV/libero-config"'
  ;;
maniskill)
  # Its planner crashes with NumPy 2, and it rejects Debian 12's software Vulkan driver.
  install -e . torch==2.13.0 mani-skill==3.0.1 numpy==1.26.4 'opencv-python<4.12' 'opencv-python-headless<4.12'
  if ! command -v nvidia-smi >/dev/null; then
    micromamba create -y -q -p "$venv/lavapipe" -c conda-forge mesa-lavapipe
    remember 'export VK_ICD_FILENAMES="$VIRTUAL_ENV/lavapipe/share/vulkan/icd.d/lvp_icd.x86_64.json"'
  fi
  ;;
calvin)
  install -e . pybullet 'hydra-core<1.4' hydra-colorlog gym numpy-quaternion scipy gitpython numba pandas matplotlib \
    cloudpickle rich
  if [ ! -d "$venv/calvin" ]; then
    git clone -q https://github.com/mees/calvin "$venv/calvin"
    git -C "$venv/calvin" submodule update -q --init calvin_env
  fi
  ;;
esac
echo "Installed. Run: source .venv-$name/bin/activate"
