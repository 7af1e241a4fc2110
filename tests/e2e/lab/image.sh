#!/bin/bash
# Builds images without a registry or a Docker daemon, and puts them on the nodes.
#
#   image.sh build NAME               prints the image's reference, whose tag changes with its content
#   image.sh load REFERENCE           gives each node the layers that it lacks
#   image.sh pause                    builds the pods' sandbox image
set -euo pipefail
shopt -s inherit_errexit
. "$(dirname "$0")/env.sh"

REPOSITORY=$(cd "$HERE/../../.." && pwd)
BASE=localhost/base:lab
LAYOUT=$CACHE/oci # an OCI image layout; it stores a layer once, however many images have it
mkdir -p "$CACHE/tmp" "$CACHE/varlib"

# In a mount namespace of its own, so that the command's mounts and its /var/lib/containers stay off the host.
isolated() {
  # shellcheck disable=SC2016
  TMPDIR=$CACHE/tmp unshare --mount sh -c 'mount --bind "$0" /var/lib && exec "$@"' "$CACHE/varlib" "$@"
}

buildah() {
  BUILDAH_ISOLATION=chroot isolated buildah \
    --root "$CACHE/storage" --runroot "$CACHE/runroot" --storage-driver overlay "$@"
}

build_pause() {
  [ ! -f "$CACHE/pause.tar" ] || return 0
  local container
  gcc -Os -static -o "$CACHE/tmp/pause" "$HERE/pause.c"
  container=$(buildah from scratch)
  buildah copy -q "$container" "$CACHE/tmp/pause" /pause
  buildah config --entrypoint '["/pause"]' "$container"
  rm -f "$CACHE/tmp/pause.tar"
  buildah commit -q --rm "$container" "docker-archive:$CACHE/tmp/pause.tar:localhost/pause:lab"
  mv "$CACHE/tmp/pause.tar" "$CACHE/pause.tar"
}

# Stands in for python:3.11-slim: Debian with a `python`, and a `pip` that may install.
build_base() {
  ! buildah inspect --type image "$BASE" >/dev/null 2>&1 || return 0
  local container rootfs=$CACHE/tmp/rootfs.tar
  unshare --mount mmdebstrap --variant=essential \
    --include=python3,python3-pip,python3-venv,ca-certificates,libgomp1,libstdc++6 \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    bookworm "$rootfs"
  container=$(buildah from scratch)
  buildah add -q "$container" "$rootfs" /
  buildah run "$container" -- rm -f /usr/lib/python3.11/EXTERNALLY-MANAGED
  buildah run "$container" -- ln -s /usr/bin/python3 /usr/local/bin/python
  buildah config --env "PATH=/usr/local/bin:$SYSTEM_PATH" "$container"
  buildah commit -q --rm "$container" "$BASE"
  rm "$rootfs"
}

build() {
  local name=localhost/steadytune-$1 certificates=/etc/ssl/certs/ca-certificates.crt options reference
  case $1 in
    operator) options=(--file "$REPOSITORY/operator/Dockerfile") ;;
    trainer) options=(--file "$REPOSITORY/trainer_image/Dockerfile" --build-arg DEVICE=cpu) ;;
    own | bare) options=(--file "$HERE/own.Dockerfile" --target "$1") ;;
    *) die "there is no image '$1'; choose operator, trainer, own or bare" ;;
  esac

  # pip in the build trusts what the host trusts and sees its folder of wheels. Neither stays in the image.
  printf '[global]\ncert = %s\ntimeout = 180\n' "$certificates" >"$CACHE/pip.conf"
  options+=(--volume "$CACHE/pip.conf:/etc/pip.conf:ro" --volume "$certificates:$certificates:ro")
  if [ -d "${PIP_FIND_LINKS:-}" ]; then
    echo "find-links = /wheels" >>"$CACHE/pip.conf"
    options+=(--volume "$PIP_FIND_LINKS:/wheels:ro")
    if [[ $1 = trainer || $1 = own ]] && compgen -G "$PIP_FIND_LINKS/torch-*+cpu-*.whl" >/dev/null; then
      options+=(--build-arg TORCH_CPU_INDEX=)
    fi
  fi

  build_base >&2
  buildah build --layers --pull-never --build-arg "BASE_IMAGE=$BASE" --tag "$name:lab" \
    "${options[@]}" "$REPOSITORY" >&2
  reference=$name:$(buildah inspect --type image --format '{{.FromImageID}}' "$name:lab" | cut -c1-12)
  # Uncompressed layers are recognized without being read, so only the new ones are written.
  # `buildah push` would compress torch again each time.
  isolated skopeo copy --quiet --dest-oci-accept-uncompressed-layers \
    "containers-storage:[overlay@$CACHE/storage+$CACHE/runroot]$name:lab" "oci:$LAYOUT:$reference" >&2
  echo "$reference"
}

# containerd accepts an archive that leaves out the blobs that it already has.
load_on() {
  local node=$1 reference=$2 folder manifest
  if on_node "$node" ctr -n k8s.io images check --quiet | grep -xF "$reference" >/dev/null; then return; fi

  folder=$RUN/$node/import
  mkdir -p "$folder"
  jq --arg name "$reference" '.manifests |= map(
      select(.annotations["org.opencontainers.image.ref.name"] == $name)
      | .annotations["io.containerd.image.name"] = $name)' "$LAYOUT/index.json" >"$folder/index.json"
  manifest=$(jq -er '.manifests[0].digest' "$folder/index.json") || die "$reference has not been built"
  on_node "$node" ctr -n k8s.io content list --quiet | sort >"$folder/present"
  { echo "$manifest" && jq -r '.config.digest, .layers[].digest' "$LAYOUT/blobs/${manifest/://}"; } |
    sort -u | comm -23 - "$folder/present" | sed 's|^sha256:|blobs/sha256/|' >"$folder/missing"

  tar -c -C "$folder" index.json -C "$LAYOUT" oci-layout --files-from "$folder/missing" |
    on_node "$node" ctr -n k8s.io images import -
}

load() {
  local node pid pids=()
  for node in "${NODES[@]}"; do
    load_on "$node" "$1" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
}

case ${1:-} in
  build) build "${2:-}" ;;
  load) load "${2:?name the image to load}" ;;
  pause) build_pause ;;
  *) die "usage: image.sh build NAME | load REFERENCE | pause" ;;
esac
