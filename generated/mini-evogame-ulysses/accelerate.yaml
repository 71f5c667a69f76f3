# Written by expspec. This only starts the ranks: FSDP2 and DeepSpeed are configured by the trainer, from separate files.
compute_environment: "LOCAL_MACHINE"
distributed_type: "MULTI_GPU"
mixed_precision: "no"
num_machines: 1
num_processes: 2
main_process_port: 0
