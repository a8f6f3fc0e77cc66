compute_environment: LOCAL_MACHINE
distributed_type: "NO"
mixed_precision: "no"  # The trainer chooses its own precision.
num_machines: 1
num_processes: 1
use_cpu: false
