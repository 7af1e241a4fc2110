#!/bin/bash
# Stops the lab and removes its state, volumes included. The tools and the image cache stay.
set -euo pipefail
. "$(dirname "$0")/env.sh"

for node in "${NODES[@]}"; do
  [ ! -d "$RUN/$node" ] || "$HERE/node.sh" kill "$node"
done
kill_host hub
rm -rf --one-file-system "$RUN"
