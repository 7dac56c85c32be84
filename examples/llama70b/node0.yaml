# Llama-3.1-70B in int8 on two nodes of two 24 GB cards: see docs/llama-70b.md.
distributed_type: MULTI_GPU
num_machines: 2
machine_rank: 0
num_processes: 4 # in all
main_process_ip: node0 # the first node's name or address
main_process_port: 29500
parallelism_config:
  parallelism_config_tp_size: 4
  role: "dsplugin:quantization=int8,max_memory=22GiB"
