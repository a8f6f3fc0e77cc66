# Start it on every machine, with that machine's --machine_rank and the first one's --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # The trainer chooses its own precision.
num_machines: 2
num_processes: 16  # Over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
