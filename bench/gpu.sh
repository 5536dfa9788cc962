#!/usr/bin/env bash
# Measures and checks fastmcl on a GPU, from a bare checkout and with no network. It ends within 9 minutes.
#
#     bench/gpu.sh OUTDIR [PART]
#
# With no PART it takes the headline timings, and spends the time that is left on `fastmcl check` for every model
# family, the kernels' gpu tests and a short training run. A PART has all the time to itself: headline, check, tests,
# train, tune, loss, step, ablate, gman, stylegan2 or scaling. tune writes OUTDIR/launch_settings.json.
#
# Each result is written as it comes, to a few JSON files and log.txt. The status is 1 if anything failed, and
# otherwise 3 if time cut something short.
#
# PYTHON    the interpreter; by default .venv's, or else python3
# WHEELS    a folder of wheels that the machine lacks; by default .whl
# BACKBONES what bench/first_blocks.py saved, by default in .backbones; without it quick needs the Hub or its cache
# DATA      images to train on; by default it trains the ring, and random images for the speed
# STEPS     the length of that run; by default 6000
# PRESET    what the part stylegan2 measures; by default stylegan2-cifar10
# FAMILIES  the presets to check
# LIMIT     the seconds that it may take; by default 520
# DEVICE    by default cuda
set -uo pipefail
[ $# -ge 1 ] || { sed -n '2,21s/^# \?//p' "$0"; exit 2; }
mkdir -p "$1" && out=$(realpath "$1") || exit 2
part=${2:-all}
data=${DATA:+$(realpath "$DATA")}
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
device=${DEVICE:-cuda}
limit=${LIMIT:-520}
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$work"' EXIT

# The packages under their import names, with nothing installed.
mkdir "$work/site" "$work/checks"
ln -s "$PWD/configs" "$work/site/fastmcl_configs"
export PYTHONPATH="$PWD:$PWD/kernels:$work/site" FASTMCL_CACHE="$work/cache" PYTHONUNBUFFERED=1
for wheel in "${WHEELS:-.whl}"/*.whl; do
  [ -e "$wheel" ] && "$python" -m zipfile -e "$wheel" "$work/site"
done
if [ -d "${BACKBONES:=.backbones}" ]; then
  export HF_HUB_CACHE="$work/hub" HF_HUB_OFFLINE=1
  "$python" bench/first_blocks.py restore "$BACKBONES" "$HF_HUB_CACHE" || exit 2
fi
"$python" -m fastmcl train ring --device "$device" --dry-run >/dev/null || exit 2

failed=()
cut_short=()
declare -A running

# start NAME LOG COMMAND...: in the background, until the limit.
start() {
  local name=$1 log=$2 left=$((limit - SECONDS))
  shift 2
  [ "$left" -gt 0 ] || { cut_short+=("$name"); return; }
  timeout --kill-after 10 "$left" "$@" >>"$log" 2>&1 &
  running[$!]=$name
}

# One file holds every check, since some machines hand back only a few.
gather_checks() {
  local file separator='{'
  for file in "$work"/checks/*.json; do
    [ -e "$file" ] || return
    echo "$separator\"$(basename "$file" .json)\":"
    cat "$file"
    separator=,
  done >"$work/gathered"
  echo '}' | cat "$work/gathered" - >"$out/.checks.json" && mv "$out/.checks.json" "$out/checks.json"
}

# Waits for all that was started, and records each as it ends.
finish() {
  local pid name status
  while [ ${#running[@]} -gt 0 ]; do
    sleep 0.5
    gather_checks
    for pid in "${!running[@]}"; do
      kill -0 "$pid" 2>/dev/null && continue
      wait "$pid"
      status=$? name=${running[$pid]}
      unset "running[$pid]"
      [ ! -e "$work/$name.log" ] || cat "$work/$name.log" >>"$out/log.txt"
      tail -n +"$((shown + 1))" "$out/log.txt" | tail -n 60
      echo "== $name ended at $SECONDS s, with status $status" | tee -a "$out/log.txt"
      shown=$(wc -l <"$out/log.txt")
      if [ "$status" -ne 0 ] && [ "$SECONDS" -ge "$limit" ]; then
        cut_short+=("$name")
      elif [ "$status" -ne 0 ]; then
        failed+=("$name")
      fi
    done
  done
  gather_checks
}
touch "$out/log.txt"
shown=$(wc -l <"$out/log.txt")

stage() {
  start "$1" "$out/log.txt" "${@:2}"
  finish
}

bench() {
  stage "$1" "$python" -m fastmcl bench "${@:2}" --device "$device" --json "$out/$1.json"
}

# The step leaves the op a fifth of the time, however slowly it compiles.
headline() {
  limit=$((limit * 4 / 5)) bench step-headline step --headline --rounds 2 --seconds 1
  bench loss-headline loss --shape 64,128,8192,10,bf16 --shape 65536,65536,512,3,bf16 --rounds 2
}

start_check() {
  start "check-$1" "$work/check-$1.log" "$python" -m fastmcl check "${@:2}" --device "$device" --json "$work/checks/$1.json"
}

# Most of a check's time is compiling, on one core, so the families run side by side.
start_checks() {
  local preset
  local -x OMP_NUM_THREADS=2
  for preset in ${FAMILIES:-benchmark celeba ring mnist-conditional quick paired upscale photos translation text-to-image}; do
    start_check "$preset" "$preset"
  done
  [ -z "${FAMILIES:-}" ] || return 0
  start_check image-mlp paper-mnist --set model.kind=image-mlp --set model.heads=1 --set model.width=512 --set model.depth=2
  start_check gman paper-mnist --set train.recipe=gman --set train.ema=0.999
  start_check clipped-fp16 mnist --set engine.precision=fp16 --set generator.clip_norm=0.1 \
    --set generator.lr_warmup=10 --set discriminator.weight_decay=0.01
}

start_tests() {
  start tests "$work/tests.log" "$python" -m pytest -m gpu -n auto --maxprocesses 8 "$@"
}

# train FOLDER: where its runs go.
train() {
  if [ -z "$data" ]; then
    stage ring "$python" -m fastmcl train ring --device "$device" --resume "$1/ring"
    data=$work/random.npy
    "$python" -c "import sys, numpy; numpy.save(sys.argv[1], numpy.random.randint(256, size=(4096, 64, 64, 3), dtype='u1'))" "$data"
  fi
  local run=("$python" -m fastmcl train benchmark --data "$data" --device "$device")
  stage train "${run[@]}" --resume "$1/train" --steps "${STEPS:-6000}"
  stage one-step-from-a-warm-cache "${run[@]}" --out "$work/warm" --steps 1
}

case $part in
  all)
    headline
    start_checks
    start_tests tests/op tests/layers
    finish
    train "$work"
    ;;
  headline) headline ;;
  check) start_checks; finish ;;
  tests) start_tests tests/op tests/layers tests/training tests/bench; finish ;;
  train) train "$out" ;;
  tune) stage tune "$python" bench/tune_kernels.py "$out/launch_settings.json" --seconds $(((limit - SECONDS) * 9 / 10)) ;;
  ablate) bench ablate step --ablate --rounds 2 ;;
  loss | scaling) bench "$part" "$part" ;;
  step) bench step step --column one-head --column mcl --rounds 2 --profile --trace "$out/trace.json" ;;
  gman) bench gman step --column gman --rounds 2 ;;
  stylegan2) bench stylegan2 step "${PRESET:-stylegan2-cifar10}" --row "eager bf16" --row fastmcl --rounds 2 ;;
  *) echo "unknown part: $part" >&2; exit 2 ;;
esac

[ ${#cut_short[@]} -eq 0 ] || echo "cut short (a PART run alone has more time): ${cut_short[*]}"
[ ${#failed[@]} -eq 0 ] || { echo "failed: ${failed[*]}"; exit 1; }
[ ${#cut_short[@]} -eq 0 ] || exit 3
echo "passed in $SECONDS s"
