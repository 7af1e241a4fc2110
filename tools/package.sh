#!/bin/bash
# package.sh OPERATOR_IMAGE TRAINER_IMAGE FOLDER
# Writes a release's chart and plain manifests. Unlike those in the repository, they name pushed images.
set -euo pipefail
export OPERATOR_IMAGE=${1:?name the operator image} TRAINER_IMAGE=${2:?name the trainer image}
folder=${3:?name the folder to write to}
root=$(dirname "$0")/..

chart=$(mktemp -d)
trap 'rm -r "$chart"' EXIT
cp -r "$root/charts/steadytune/." "$chart"
awk '/^[a-z]/ {section = toupper($1); sub(":", "", section)}
     $0 == "  image: \"\"" {$0 = "  image: \"" ENVIRON[section "_IMAGE"] "\""} 1' \
  "$root/charts/steadytune/values.yaml" >"$chart/values.yaml"
helm package "$chart" --destination "$folder"
"$root/deploy/render.sh" --values "$chart/values.yaml" >"$folder/steadytune.yaml"
