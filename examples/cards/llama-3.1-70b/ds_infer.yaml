# meta-llama/Llama-3.1-70B on 2 nodes of 2 x 24 GB: a rank holds up to 16.9 GiB of weights.
# The model card shows how to launch it.
distributed_type: MULTI_GPU # also without GPUs: MULTI_CPU would start a single process
num_processes: 4 # on all nodes together
num_machines: 2
machine_rank: 0 # this node's number, from 0
main_process_ip: "node0" # node 0, as the others reach it
main_process_port: 29500
parallelism_config:
  parallelism_config_tp_size: 4 # ranks that split each layer
  # Turns the plugin on, and carries its other settings, with commas between them: quantization=int8, nf4 or
  # fp4; zero_stage=3; offload=cpu or disk; max_memory=22GiB; timeout=600; fast=false.
  role: "dsplugin:quantization=int8"
