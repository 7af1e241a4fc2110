#!/bin/bash
# Starts the lab. If it is already up, brings back the nodes that were killed, cut off or cordoned.
set -euo pipefail
. "$(dirname "$0")/env.sh"

PKI=$RUN/pki

new_key() { openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/$1.key"; }

# new_identity NAME SUBJECT [ALTERNATIVE_NAMES] writes a certificate, and a kubeconfig that presents it.
new_identity() {
  new_key "$1"
  openssl req -x509 -new -key "$PKI/$1.key" -subj "$2" -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -days 365 \
    -addext basicConstraints=critical,CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    ${3:+-addext "subjectAltName=$3"} -out "$PKI/$1.crt"
  cat >"$RUN/$1.conf" <<EOF
apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://$HUB_IP:6443", certificate-authority: "$PKI/ca.crt"}}]
users: [{name: lab, user: {client-certificate: "$PKI/$1.crt", client-key: "$PKI/$1.key"}}]
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
current-context: lab
EOF
  chmod 600 "$RUN/$1.conf"
}

make_identities() {
  local service=kubernetes.default.svc
  mkdir -p "$PKI"
  new_key service-accounts
  new_key ca
  openssl req -x509 -new -key "$PKI/ca.key" -subj /CN=steadytune-lab -days 365 \
    -addext keyUsage=critical,keyCertSign,digitalSignature -out "$PKI/ca.crt"
  new_identity apiserver /CN=apiserver \
    "IP:$HUB_IP,IP:10.96.0.1,DNS:kubernetes,DNS:kubernetes.default,DNS:$service,DNS:$service.cluster.local"
  new_identity admin /O=system:masters/CN=admin
  new_identity controller-manager /CN=system:kube-controller-manager
  new_identity scheduler /CN=system:kube-scheduler
  new_identity proxy /CN=system:kube-proxy
  for node in "${NODES[@]}"; do
    new_identity "$node" "/O=system:nodes/CN=system:node:$node" "IP:$(node_ip "$node")"
  done
}

start_hub() {
  setsid env -i LAB="$LAB" PATH=$SYSTEM_PATH \
    unshare --mount --pid --net --fork --mount-proc bash "$HERE/hub_init.sh" >"$RUN/hub.log" 2>&1 </dev/null &
  record_host hub $!
  wait_for 180 kubectl get serviceaccount default
}

if is_dead hub || [ ! -e "$RUN/started" ]; then
  "$HERE/down.sh"
  "$HERE/image.sh" pause
  make_identities
  start_hub
  touch "$RUN/started"
fi

pids=()
for node in "${NODES[@]}"; do
  "$HERE/node.sh" start "$node" &
  pids+=($!)
done
for pid in "${pids[@]}"; do wait "$pid"; done
kubectl uncordon "${NODES[@]}"
