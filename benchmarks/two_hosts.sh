#!/bin/bash
# Runs a program on two hosts, which are network namespaces made here, with two ranks on each.
# It needs root and iproute2.
#
#   benchmarks/two_hosts.sh torchrun|mpirun [python's arguments; by default the demo]
#
# `mpirun` is the first on PATH, of MPICH or Open MPI, and `python` likewise.
set -euo pipefail

# Both MPIs start their remote daemons through this script, in the place of ssh.
if [[ -n ${TWO_HOSTS:-} ]]; then
    while [[ $1 == -* ]]; do shift; done
    exec ip netns exec "$TWO_HOSTS-$1" unshare --uts sh -c "hostname $1; ${*:2}"
fi

launcher=${1:?name torchrun or mpirun}
shift
(($#)) || set -- -m shardfuse demo
self=$(realpath "$0") hosts=(10.213.0.1 10.213.0.2)
export TWO_HOSTS=shardfuse$$ GLOO_SOCKET_IFNAME=link CUDA_VISIBLE_DEVICES=

trap 'for host in "${hosts[@]}"; do ip netns delete "$TWO_HOSTS-$host"; done' EXIT
for host in "${hosts[@]}"; do ip netns add "$TWO_HOSTS-$host"; done
ip link add name link netns "$TWO_HOSTS-${hosts[0]}" type veth \
    peer name link netns "$TWO_HOSTS-${hosts[1]}"
for host in "${hosts[@]}"; do
    ip -n "$TWO_HOSTS-$host" address add "$host/24" dev link
    ip -n "$TWO_HOSTS-$host" link set dev link up
    ip -n "$TWO_HOSTS-$host" link set dev lo up
done

on() { timeout 300 "$self" "$1" "$(printf '%q ' "${@:2}")"; }

if [[ $launcher == torchrun ]]; then
    torchrun=(python -m torch.distributed.run --nnodes 2 --nproc-per-node 2)
    torchrun+=(--rdzv-backend c10d --rdzv-endpoint "${hosts[0]}")
    on "${hosts[1]}" "${torchrun[@]}" "$@" &
    on "${hosts[0]}" "${torchrun[@]}" "$@" || status=$?
    wait $! && exit "${status:-0}"
elif [[ $(mpirun --version) == *HYDRA* ]]; then
    on "${hosts[0]}" mpirun -launcher rsh -launcher-exec "$self" \
        -hosts "${hosts[0]}:2,${hosts[1]}:2" -n 4 "$(command -v python)" "$@"
else
    on "${hosts[0]}" mpirun --allow-run-as-root --bind-to none --prtemca plm_ssh_agent "$self" \
        --host "${hosts[0]}:2,${hosts[1]}:2" -n 4 "$(command -v python)" "$@"
fi
