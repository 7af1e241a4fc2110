#!/bin/bash
# Prints what deploy/steadytune.yaml should hold: the namespace, then the chart with its default values.
# Arguments go to helm.
set -euo pipefail
cd "$(dirname "$0")/.."

# The lab's helm serves on a machine that has no other.
PATH=$PATH:${LAB:-$HOME/.cache/steadytune-lab}/tools/bin
if ! command -v helm >/dev/null; then
  echo "Rendering deploy/ needs helm on PATH: https://helm.sh/docs/intro/install/" >&2
  exit 1
fi

cat <<EOF
# Generated from charts/steadytune by \`make generate\`. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: steadytune-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
EOF
helm template steadytune charts/steadytune --namespace steadytune-system "$@"
