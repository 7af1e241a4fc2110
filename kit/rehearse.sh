#!/bin/bash
# rehearse.sh PYTHON BUNDLE FOLDER
# Rehearses the kit on the CPU with no network, and runs the exactness and export tests beside it.
set -euo pipefail
if [ -z "${WITHOUT_NETWORK:-}" ]; then
  WITHOUT_NETWORK=1 exec unshare --net --map-root-user "$0" "$@"
fi
ip link set lo up

python=${1:?name the Python of kit/machine.txt} bundle=${2:?name the bundle} folder=${3:?name a folder}
mkdir -p "$folder"
# Both runs import the same packages, so they share what they compile.
PYTHONPYCACHEPREFIX=$(realpath "$folder")/bytecode
export PYTHONPYCACHEPREFIX
unset PYTHONPATH

# rehearse NAME PARTS...
rehearse() {
  "$python" "$bundle" --rehearse --minutes 20 --folder "$folder" --output "$folder/$1.json" "${@:2}"
}

status=0
rehearse tests tests exactness >"$folder/tests.txt" 2>&1 &
rehearse measures job saves snapshots throughput recovery goodput slow scale || status=$?
wait $! || status=$?
cat "$folder/tests.txt"
exit "$status"
