#!/usr/bin/env bash
# Checks, times and tunes the kernels on a GPU machine with no network, the most valuable first.
#
#   bench/gpu_run.sh [--smoke] [--again] [--compile-for TARGET] [PART...]
#
# Each row is saved as it is measured, and the next call goes on where this one stopped. A part that
# fails or crashes does not stop the rest. bench/README.md lists the parts.
#
#   DEADLINE  seconds for this call (default 560)          COMMIT  the results' stamp, if no git
#   RESULTS   their folder (default bench/results)         PYTHON  the interpreter (default python3)
#   WHEELS    the peers, from `python -m bench.wheels`
set -u
[ -z "${RESULTS-}" ] || RESULTS=$(realpath -m "$RESULTS")
[ -z "${WHEELS-}" ] || WHEELS=$(realpath -m "$WHEELS")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
deadline=${DEADLINE:-560}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}:$scratch/peers"
case " $* " in *" --smoke "*) export RESULTS=${RESULTS:-$scratch/results} ;; esac

if [ -n "${WHEELS-}" ]; then
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$scratch/peers" \
    "$WHEELS"/*.whl || exit
fi

# `timeout` puts the run in a process group of its own, which the terminal's Ctrl-C would miss.
trap 'kill "$child" 2>/dev/null; wait; exit 130' INT TERM
status=0 crashed=
while ((SECONDS < deadline)); do
  timeout --preserve-status --kill-after 20 $((deadline - SECONDS)) \
    "$python" -m bench.run --marker "$scratch/running" "$@" &
  wait $((child = $!))
  status=$?
  # A step that leaves a new marker has crashed the process. The next one goes past it.
  marker=$(cat "$scratch/running" 2>/dev/null) && [ "$marker" != "$crashed" ] || break
  crashed=$marker
done
exit "$status"
