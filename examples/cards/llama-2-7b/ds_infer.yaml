# meta-llama/Llama-2-7b-hf on 4 x 48 GB: a rank holds up to 12.6 GiB of weights.
# The model card shows how to launch it.
distributed_type: MULTI_GPU # also without GPUs: MULTI_CPU would start a single process
num_processes: 4 # on all nodes together
parallelism_config:
  parallelism_config_tp_size: 1 # ranks that split each layer
  parallelism_config_dp_replicate_size: 4 # copies, each for requests of its own
  # Turns the plugin on, and carries its other settings, with commas between them: quantization=int8, nf4 or
  # fp4; zero_stage=3; offload=cpu or disk; max_memory=22GiB; timeout=600; fast=false.
  role: "dsplugin"
