# facebook/opt-1.3b on 2 x 8 GB: a rank holds up to 1.2 GiB of weights.
# The model card shows how to launch it.
distributed_type: MULTI_GPU # also without GPUs: MULTI_CPU would start a single process
num_processes: 2 # on all nodes together
parallelism_config:
  parallelism_config_tp_size: 2 # ranks that split each layer
  # Turns the plugin on, and carries its other settings, with commas between them: quantization=int8, nf4 or
  # fp4; zero_stage=3; offload=cpu or disk; max_memory=22GiB; timeout=600; fast=false.
  role: "dsplugin"
