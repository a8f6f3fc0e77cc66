compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # The trainer chooses its own precision.
num_machines: 1
num_processes: 2  # One for each GPU; --num_processes overrides it.
use_cpu: false
