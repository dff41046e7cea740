#!/usr/bin/env bash
# Counts and packs conversation JSONL, set by the variables below. Arguments go on to `paddle-embodied pack`.
#   MODEL_PATH=/path/to/HunyuanOCR INPUT_LIST=./configs/data_list.txt bash tools/pack_data.sh
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
python="${PYTHON:-$([ -x "$root/.venv/bin/python" ] && echo "$root/.venv/bin/python" || echo python3)}"
cores="$(getconf _NPROCESSORS_ONLN)"
PACK_LEN="${PACK_LEN:-20480}"

exec "$python" "$root/tools/pipeline_count_and_pack.py" \
  --model-path "${MODEL_PATH:?set it to the folder of the model}" \
  --input-list "${INPUT_LIST:-./configs/data_list.txt}" \
  --count-output-dir "${COUNT_OUTPUT_DIR:-./data/parsing_jsonl_count}" \
  --output "${PACK_OUTPUT:-./data/parsing_packed_${PACK_LEN}.jsonl}" \
  --pack-length "$PACK_LEN" \
  --num-processes "${NUM_PROCESSES:-$((cores < 32 ? cores : 32))}" \
  --threads-per-process "${THREADS_PER_PROCESS:-8}" \
  --log-file "${LOG_FILE:-pack_data.log}" \
  "$@"
