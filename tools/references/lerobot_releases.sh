#!/usr/bin/env bash
# Has each release of LeRobot write unittests/published/releases again: bash lerobot_releases.sh [VERSION...]
# A release is installed beside the reference environment, with only the packages that it needs in other versions.
set -euo pipefail
here="$(dirname "$(realpath "$0")")"
python="$(bash "$here/setup_env.sh")"
shelf="${PADDLE_EMBODIED_LEROBOT_RELEASES:-${XDG_CACHE_HOME:-$HOME/.cache}/paddle_embodied/lerobot-releases}"

add() { # FOLDER PACKAGE...
  [ -d "$shelf/$1" ] || "$python" -m pip install -q --no-deps --target "$shelf/$1" "${@:2}"
  path="$path${path:+:}$shelf/$1"
}

[ $# -gt 0 ] || set -- 0.3.3 0.4.0 0.4.1 0.4.2 0.4.3 0.4.4 0.5.0 0.5.1 0.6.0 0.6.1 0.7.0 0.7.1
for version in "$@"; do
  path=""
  [ "$version" = 0.7.1 ] || add "lerobot-$version" "lerobot==$version"
  case "$version" in
    0.3.*) add dep-4.51 transformers==4.51.3 tokenizers==0.21.4 huggingface-hub==0.35.3 ;;&
    0.[34].*) add dep-4.57 transformers==4.57.1 tokenizers==0.22.1 huggingface-hub==0.35.3 peft==0.18.0 \
      diffusers==0.35.2 datasets==4.1.1 ;;&
    0.5.*) add dep-5.3 transformers==5.3.0 tokenizers==0.22.2 peft==0.18.1 ;;&
    0.6.*) add dep-5.5 transformers==5.5.4 tokenizers==0.22.2 peft==0.18.1 ;;&
    0.[345].* | 0.6.0) add dep-draccus draccus==0.10.0 pyyaml-include==1.4.1 deepdiff orderly-set pyserial imageio ;;
  esac
  PYTHONPATH="$path" "$python" "$here/lerobot_releases.py"
  if [ "$version" = 0.3.3 ]; then
    PYTHONPATH="$path" "$python" "$here/pi0_first_port.py" write
    PYTHONPATH="${path/"$shelf/dep-4.51:"/}" "$python" "$here/pi0_first_port.py" act
  fi
done
