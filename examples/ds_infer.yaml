# accelerate launch --config_file examples/ds_infer.yaml examples/generate.py
distributed_type: MULTI_GPU # also without GPUs: MULTI_CPU would start a single process
num_processes: 2
parallelism_config:
  parallelism_config_tp_size: 2
  # Turns the plugin on. Settings may follow, as in "dsplugin:quantization=int8,max_memory=22GiB".
  role: dsplugin
