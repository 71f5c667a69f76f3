#!/usr/bin/env bash
# A two-node Slurm with stand-in GPUs, for as long as standard input stays open. Run it under `unshare -nm`.
set -euo pipefail
folder=$1
host=$(hostname -s)

# getaddrinfo(AI_ADDRCONFIG) fails where 127.0.0.1 is the only address.
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
echo "127.0.0.1 localhost $host $(hostname) n1 n2" >"$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts

mkdir "$folder"/{state,n1,n2,dev}
head -c 1024 /dev/urandom >"$folder/munge.key"
chmod 400 "$folder/munge.key"
for number in 0 1 2 3; do mknod "$folder/dev/gpu$number" c 1 3; done
echo "NodeName=n[1-2] Name=gpu Type=h100 File=$folder/dev/gpu[0-3]" >"$folder/gres.conf"
cat >"$folder/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$folder/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
ReturnToService=2
KillWait=60
GresTypes=gpu
NodeName=n1 NodeHostname=$host NodeAddr=127.0.0.1 Port=16821 CPUs=32 RealMemory=256000 Gres=gpu:h100:4
NodeName=n2 NodeHostname=$host NodeAddr=127.0.0.1 Port=16822 CPUs=32 RealMemory=256000 Gres=gpu:h100:4
PartitionName=gpu Nodes=n[1-2] Default=YES MaxTime=INFINITE State=UP
CONF
export SLURM_CONF=$folder/slurm.conf

daemons=()
start() {
  "$@" >>"$folder/daemons.log" 2>&1 </dev/null &
  daemons=("$!" "${daemons[@]}")
}
stop() {
  timeout 10 scancel --full --signal=KILL --user=root || true
  for daemon in "${daemons[@]}"; do kill "$daemon" && wait "$daemon" || true; done
}
trap stop EXIT

start munged -F --key-file="$folder/munge.key" --socket="$folder/munge.sock" --pid-file="$folder/munge.pid" \
  --seed-file="$folder/munge.seed" --log-file="$folder/munge.log"
for _ in $(seq 300); do [[ -S $folder/munge.sock ]] || sleep 0.1; done
start slurmctld -D -c
start slurmd -D -N n1
start slurmd -D -N n2
for _ in $(seq 120); do
  if [[ $(timeout 5 sinfo -h -t idle -o %D 2>/dev/null) == 2 ]]; then
    echo up
    read -r _ || true
    exit 0
  fi
  sleep 0.5
done
exit 1
