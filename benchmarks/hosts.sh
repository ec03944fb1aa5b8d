#!/bin/bash
# Runs a program on several hosts, which are network namespaces made here, on one switch.
# It needs root and iproute2.
#
#   [HOSTS=2] [RANKS_EACH=2] [RATE=500mbit] benchmarks/hosts.sh torchrun|mpirun [python's arguments]
#
# The program is by default the demo. RATE limits what each host sends.
# `mpirun` is the first on PATH, of MPICH or Open MPI, and `python` likewise.
set -euo pipefail

# Both MPIs start their remote daemons through this script, in the place of ssh.
if [[ -n ${NAMESPACES:-} ]]; then
    while [[ $1 == -* ]]; do shift; done
    exec ip netns exec "$NAMESPACES-$1" unshare --uts sh -c "hostname $1; ${*:2}"
fi

launcher=${1:?name torchrun or mpirun}
shift
(($#)) || set -- -m shardfuse demo
self=$(realpath "$0") each=${RANKS_EACH:-2}
mapfile -t hosts < <(seq -f 10.213.0.%g "${HOSTS:-2}")
export NAMESPACES=shardfuse$$ GLOO_SOCKET_IFNAME=link CUDA_VISIBLE_DEVICES=
# Left alone, these libraries notice that the hosts share memory, and go round the link.
export UCX_TLS=tcp,self FI_PROVIDER=tcp

trap 'for name in switch "${hosts[@]}"; do ip netns delete "$NAMESPACES-$name"; done' EXIT
for name in switch "${hosts[@]}"; do ip netns add "$NAMESPACES-$name"; done
ip -n "$NAMESPACES-switch" link add name switch up type bridge
for host in "${hosts[@]}"; do
    own=$NAMESPACES-$host port=port${host##*.}
    ip link add name link netns "$own" type veth peer name "$port" netns "$NAMESPACES-switch"
    ip -n "$NAMESPACES-switch" link set dev "$port" master switch up
    ip -n "$own" address add "$host/24" dev link
    ip -n "$own" link set dev link up
    ip -n "$own" link set dev lo up
    [[ -z ${RATE:-} ]] || tc -n "$own" qdisc add dev link root tbf rate "$RATE" burst 256kb latency 10ms
done

on() { timeout 500 "$self" "$1" "$(printf '%q ' "${@:2}")"; }

slots=$(IFS=, && echo "${hosts[*]/%/:$each}") ranks=$((each * ${#hosts[@]}))
if [[ $launcher == torchrun ]]; then
    torchrun=(python -m torch.distributed.run --nnodes "${#hosts[@]}" --nproc-per-node "$each")
    torchrun+=(--rdzv-backend c10d --rdzv-endpoint "${hosts[0]}")
    agents=()
    for host in "${hosts[@]}"; do
        on "$host" "${torchrun[@]}" "$@" &
        agents+=($!)
    done
    for agent in "${agents[@]}"; do wait "$agent" || status=$?; done
    exit "${status:-0}"
elif [[ $(mpirun --version) == *HYDRA* ]]; then
    on "${hosts[0]}" mpirun -launcher rsh -launcher-exec "$self" \
        -hosts "$slots" -n "$ranks" "$(command -v python)" "$@"
else
    on "${hosts[0]}" mpirun --allow-run-as-root --bind-to none --prtemca plm_ssh_agent "$self" \
        --host "$slots" -n "$ranks" "$(command -v python)" "$@"
fi
