#!/usr/bin/env bash
# Checks and measures fastmcl on a card, from a bare checkout and with no network.
#
#     bench/gpu.sh OUTDIR [PART]
#
# With no PART it runs `fastmcl check` for every model family, side by side with the kernels' gpu tests, then a short
# real training run and the two benchmarks' headline cases. A PART is one of check, tests, train, loss, step, ablate,
# gman, stylegan2 and scaling. Either way it ends within 9 minutes, and what is cut short keeps its JSON so far.
#
# PYTHON  the interpreter; by default .venv's, or else python3
# WHEELS  a folder of wheels that the machine lacks; by default .whl
# DATA    pictures to train on; by default it trains the ring, and random pictures for the speed
# STEPS   the length of that run; by default 6000
# PRESET  what the part stylegan2 measures; by default stylegan2-cifar10
# FAMILIES  the presets to check
# DEVICE  by default cuda
set -uo pipefail
[ $# -ge 1 ] || { sed -n '2,16s/^# \?//p' "$0"; exit 2; }
mkdir -p "$1" && out=$(realpath "$1") || exit 2
part=${2:-all}
data=${DATA:+$(realpath "$DATA")}
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
device=${DEVICE:-cuda}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The packages under their import names, with nothing installed.
mkdir "$work/site"
ln -s "$PWD/configs" "$work/site/fastmcl_configs"
export PYTHONPATH="$PWD:$PWD/kernels:$work/site" FASTMCL_CACHE="$work/cache"
for wheel in "${WHEELS:-.whl}"/*.whl; do
  [ -e "$wheel" ] && "$python" -m zipfile -e "$wheel" "$work/site"
done
"$python" -m fastmcl train ring --device "$device" --dry-run >/dev/null || exit 2

limit=520
failed=()
within_limit() {
  local name=$1 left=$((limit - SECONDS))
  shift
  [ "$left" -gt 0 ] || return 124
  timeout --kill-after 10 "$left" "$@" >"$out/$name.log" 2>&1
}

report() {
  echo "== $1, ended by $SECONDS s"
  [ ! -e "$out/$1.log" ] || tail -n 40 "$out/$1.log"
  [ "$2" -eq 0 ] || failed+=("$1 ($([ "$2" -eq 124 ] && echo "out of time" || echo "status $2"))")
}

stage() {
  within_limit "$@"
  report "$1" $?
}

# Most of a check's time is compiling, on one core, so the families run side by side.
declare -A checks
start_checks() {
  for preset in ${FAMILIES:-benchmark celeba ring mnist-mlp mnist-conditional mnist-gman photos translation text-to-image}; do
    within_limit "check-$preset" "$python" -m fastmcl check "$preset" --device "$device" \
      --json "$out/check-$preset.json" &
    checks[$preset]=$!
  done
}

finish_checks() {
  for preset in "${!checks[@]}"; do
    wait "${checks[$preset]}"
    report "check-$preset" $?
  done
}

bench() {
  local name=$1
  shift
  stage "$name" "$python" -m fastmcl bench "$@" --device "$device" --json "$out/$name.json"
}

tests() {
  stage tests "$python" -m pytest -m gpu -n auto --maxprocesses 8 "$@"
}

train() {
  if [ -z "$data" ]; then
    stage ring "$python" -m fastmcl train ring --device "$device" --resume "$out/ring"
    data=$work/random.npy
    "$python" -c "import sys, numpy; numpy.save(sys.argv[1], numpy.random.randint(256, size=(4096, 64, 64, 3), dtype='u1'))" "$data"
  fi
  local run=("$python" -m fastmcl train benchmark --data "$data" --device "$device")
  stage train "${run[@]}" --resume "$out/train" --steps "${STEPS:-6000}"
  local began=$SECONDS
  stage warm-start "${run[@]}" --out "$work/warm" --steps 1
  echo "a run of one step with a warm compile cache took $((SECONDS - began)) s" | tee -a "$out/warm-start.log"
}

case $part in
  all)
    start_checks
    tests tests/op tests/layers
    finish_checks
    train
    bench loss-headline loss --shape 64,128,8192,10,bf16 --shape 65536,65536,512,3,bf16 --rounds 2
    bench step-headline step --column mcl --row "eager fp32" --row fastmcl --rounds 2
    ;;
  check) start_checks; finish_checks ;;
  tests) tests tests/op tests/layers tests/training tests/bench ;;
  train) train ;;
  ablate) bench ablate step --ablate --rounds 2 ;;
  loss | scaling) bench "$part" "$part" ;;
  step) bench step step --column one-head --column mcl --rounds 2 --profile --trace "$out/trace.json" ;;
  gman) bench gman step --column gman --rounds 2 ;;
  stylegan2) bench stylegan2 step "${PRESET:-stylegan2-cifar10}" --row "eager bf16" --row fastmcl --rounds 2 ;;
  *) echo "unknown part: $part" >&2; exit 2 ;;
esac

[ ${#failed[@]} -eq 0 ] || { printf 'failed: %s\n' "${failed[@]}"; exit 1; }
echo "passed in $SECONDS s"
