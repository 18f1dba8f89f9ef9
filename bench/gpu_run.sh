#!/usr/bin/env bash
# Tests, tunes and times the kernels on a GPU machine with no network and nothing to install.
#
#   bench/gpu_run.sh [--smoke] [PART...]
#
# PART is check, tests, tests-matmul, tune:FORMAT, time:FORMAT, tune-matmul:CASE, time-matmul:CASE,
# experts:FORMAT, tokens or offline, where CASE is FORMAT[:ACTIVATIONS]. Without its colon a part means
# every format or case. The default is all but offline, which needs a model. Each part is stopped before
# eight minutes, and one that fails does not stop the rest. --smoke runs one small case per format,
# needs no GPU and keeps no result.
#
#   RESULTS  folder for the JSON (default bench/results)    COMMIT  what to stamp it with, if no git
#   WHEELS   folder of peers' wheels to unpack first        PYTHON  the interpreter (default python3)
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}:$scratch/peers"

smoke=
if [ "${1-}" = --smoke ]; then
  smoke=--smoke
  shift
  export RESULTS=${RESULTS:-$scratch/results}
  "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || export TRITON_INTERPRET=1
fi

failed=()
if [ -n "${WHEELS-}" ]; then
  for wheel in "$WHEELS"/*.whl; do
    "$python" -m zipfile -e "$wheel" "$scratch/peers" || failed+=("$wheel")
  done
fi

[ $# -gt 0 ] || set -- check tests tests-matmul tune-matmul time-matmul experts tokens tune time
parts=()
for part in "$@"; do
  case $part in
    tune | time)
      formats=$("$python" -c 'import weightpress; print(*weightpress.list_formats())') || exit
      for format in $formats; do parts+=("$part:$format"); done ;;
    tune-matmul | time-matmul)
      cases=$("$python" -c 'from bench.matmul import CASES; print(*CASES)') || exit
      for case in $cases; do parts+=("$part:$case"); done ;;
    experts)
      formats=$("$python" -c 'from bench.experts import FORMATS; print(*FORMATS)') || exit
      for format in $formats; do parts+=("$part:$format"); done ;;
    *) parts+=("$part") ;;
  esac
done

for part in "${parts[@]}"; do
  case $part in
    check) command=(-m weightpress check) ;;
    tests | tests-matmul)
      command=(-m pytest -q tests/kernels)
      [ "$part" = tests ] || command=(-m pytest -q tests/matmul)
      if [ -n "$smoke" ]; then
        command+=(-k test_empty)
      elif "$python" -c 'import xdist' 2>/dev/null; then
        command+=(-n auto --maxprocesses 12)
      fi ;;
    tune:* | time:*) command=(-m bench.codecs "${part%%:*}" "${part#*:}" $smoke) ;;
    tune-matmul:* | time-matmul:*) command=(-m bench.matmul "${part%%-*}" "${part#*:}" $smoke) ;;
    experts:*) command=(-m bench.experts "${part#*:}" $smoke) ;;
    offline) command=(-m bench.offline) ;;
    tokens) command=(-m bench.tokens $smoke) ;;
    *) echo "unknown part $part" >&2; failed+=("$part"); continue ;;
  esac
  echo "== $part"
  started=$SECONDS
  timeout --kill-after 10 460 "$python" "${command[@]}" || failed+=("$part")
  echo "== $part took $((SECONDS - started)) s"
done

if [ ${#failed[@]} -gt 0 ]; then
  echo "failed: ${failed[*]}"
  exit 1
fi
echo "all ${#parts[@]} parts passed"
