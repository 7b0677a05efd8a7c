#!/bin/sh
# What can be checked only on an NVIDIA GPU, in parts of at most ten minutes each.
#
#   benchmarks/gpu.sh tests               the CUDA tests, then a short run of three models
#   benchmarks/gpu.sh times               prediction times, for the leaderboard and for every model
#   benchmarks/gpu.sh speed               the training benchmark
#   benchmarks/gpu.sh board [OPTIONS]     leaderboard runs; repeat it until it finishes
#
# Results go to $OUT (default: scratch/gpu). OPTIONS are those of `amcbench run`.
set -u
cd "$(dirname "$0")/.." || exit
OUT=${OUT:-scratch/gpu}
mkdir -p "$OUT"
status=0

# step NAME SECONDS ARGUMENTS: runs Python with a time limit, and keeps its output as NAME.txt.
step() {
    name=$1 seconds=$2
    shift 2
    timeout -k 3 "$seconds" python "$@" > "$OUT/$name.txt" 2>&1 || {
        status=$?
        echo "$name ended with status $status (124 means that its time ran out)." >> "$OUT/$name.txt"
    }
    tail -n 40 "$OUT/$name.txt"
}

step device 40 -c 'from amcbench.devices import *; print(get_hardware(select_device("cuda")).label, get_library_versions())'
[ "$status" = 0 ] || exit "$status"
part=${1:-tests}
[ $# = 0 ] || shift
case $part in
tests)
    step tests 300 -m pytest -q -n 8 tests/gpu tests/plugins/test_denoiser.py
    step readme 240 -m amcbench run --models sprint,tcn_gru,mcldnn --recipe strong --per-cell 50 --out "$OUT/readme"
    ;;
times)
    cp -R leaderboard "$OUT"
    step retime 360 -m amcbench retime --untrained --device cuda --out "$OUT/leaderboard"
    step prediction 180 -m amcbench profile --models all --device cuda
    ;;
speed)
    step training 240 -m benchmarks.training --device cuda --jobs 8 --command
    step models 300 -m benchmarks.training --device cuda --jobs 8 --models all --peers plain --batches 16
    ;;
board)
    step board 540 -m amcbench run --models all --recipe strong --device cuda --jobs 8 --out "$OUT/board" "$@"
    ;;
*)
    echo "Choose tests, times, speed or board." >&2
    exit 2
    ;;
esac
exit "$status"
