# Sourced from the checkout's root: makes or reuses .venv/, with the extras named in $1, and activates it.
if [ ! -x .venv/bin/pip ]; then
  python="${PYTHON:-python3}"
  "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' ||
    { echo "Python 3.11 to 3.13 is needed. Set PYTHON to one." >&2 && exit 1; }
  "$python" -m venv .venv
fi
source .venv/bin/activate
pins="$(cat setup.py pyproject.toml constraints.txt | cksum | cut -d' ' -f1)"
if ! compgen -G ".venv/installed-*$1*-$pins" >/dev/null; then
  echo "Installing into .venv/ ..."
  pip install -q --disable-pip-version-check -c constraints.txt -e ".[$1]"
  touch ".venv/installed-$1-$pins"
fi

# Succeeds if MuJoCo can render, after installing the libraries for that where no password is needed.
gl_packages="libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri"
can_render() {
  MUJOCO_GL="${MUJOCO_GL:-egl}" python -c \
    'import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8).close()' 2>/dev/null
}
ensure_rendering() {
  can_render && return
  local as_root=""
  [ "$(id -u)" = 0 ] || as_root="sudo -n"
  { $as_root apt-get update -qq && $as_root apt-get install -y -qq $gl_packages; } >/dev/null 2>&1 && can_render
}
