#!/usr/bin/env bash
# A Kubernetes control plane and the stand-in kubelet, for as long as standard input stays open.
# Run it as PID 1 of new PID and network namespaces, so that its fixed ports are free and all of it ends with it.
set -euo pipefail
folder=$1 python=$2
cd "$folder"

# getaddrinfo(AI_ADDRCONFIG) fails where 127.0.0.1 is the only address.
ip link set lo up
ip addr add 127.0.0.2/8 dev lo

openssl ecparam -genkey -name prime256v1 -noout -out accounts.key
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >tokens.csv
cat >kubeconfig <<CONFIG
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin}}]
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: "$folder/apiserver.crt"}}]
users: [{name: admin, user: {token: "$token"}}]
CONFIG

start() { "${@:2}" >"$1.log" 2>&1 </dev/null & }
await() {
  until kubectl --kubeconfig kubeconfig --cache-dir cache "$@" >await.log 2>&1; do
    [[ $(jobs -rp | wc -l) == "$daemons" && $SECONDS -lt 600 ]] || exit 1
    sleep 0.5
  done
}

start etcd etcd --data-dir etcd --unsafe-no-fsync --initial-cluster default=http://127.0.0.1:2380 \
  --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
  --listen-peer-urls http://127.0.0.1:2380 --initial-advertise-peer-urls http://127.0.0.1:2380
# On a loaded machine the API server gives up if its own start-up steps take too long, so it gets several tries.
# shellcheck disable=SC2016
start apiserver bash -c 'for _ in 1 2 3; do "$@"; done' _ \
  kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir . --token-auth-file tokens.csv \
  --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
  --service-cluster-ip-range 10.0.0.0/24 --service-account-issuer https://kubernetes.default.svc \
  --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
  --enable-priority-and-fairness=false
daemons=2
await get --raw /readyz
start controllers kube-controller-manager --kubeconfig kubeconfig --secure-port 0 --leader-elect=false \
  --controllers job,serviceaccount,resourcequota,garbagecollector
start kubelet "$python" -I "$(dirname -- "$0")/kubelet.py" "$folder"
daemons=4
await get serviceaccount default
echo up
read -r _ || true
