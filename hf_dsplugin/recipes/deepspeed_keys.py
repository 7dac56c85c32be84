"""The keys of DeepSpeed 0.20's training and inference configs that no setting of ours takes, each with the reason."""

from typing import NamedTuple


class Remark(NamedTuple):
    text: str
    in_script: bool = False  # it has an equivalent, outside the launch file


def _each(keys: str, text: str, in_script: bool = False, under: str = "") -> dict[str, Remark]:
    return {f"{under}{key}": Remark(text, in_script) for key in keys.split()}


def _training(**arguments: str) -> dict[str, Remark]:
    return {key: Remark(f"TrainingArguments({names})", in_script=True) for key, names in arguments.items()}


ALIASES = {
    "tp": "tensor_parallel",
    "zero": "zero_optimization",
    "bfloat16": "bf16",
    "kernel_inject": "replace_with_kernel_inject",
    "max_tokens": "max_out_tokens",
}

_ZERO, _OFFLOAD = "zero_optimization.", "zero_optimization.offload_param."
_SIZED = "buffers, buckets and prefetching are sized from the model and max_memory"
_STAGE_3 = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
    "max_reuse_distance module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"
)
_SAVING = "gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save"

# A section's remark covers all that is in it.
REMARKS = {
    **_training(
        train_batch_size="per_device_train_batch_size=..., gradient_accumulation_steps=...",
        train_micro_batch_size_per_gpu="per_device_train_batch_size=...",
        gradient_accumulation_steps="gradient_accumulation_steps=...",
        gradient_clipping="max_grad_norm=...",
        optimizer="optim=..., learning_rate=..., weight_decay=...",
        scheduler="lr_scheduler_type=..., warmup_steps=...",
        steps_per_print="logging_steps=...",
        activation_checkpointing="gradient_checkpointing=True",
        dataloader_drop_last="dataloader_drop_last=...",
    ),
    **_each("tensorboard wandb comet csv_monitor", "TrainingArguments(report_to=...)", in_script=True),
    **_each("amp torch_autocast", "torch.autocast, or TrainingArguments(bf16=True)", in_script=True),
    **_each("wall_clock_breakdown flops_profiler comms_logger timers", "hf_dsplugin.profile()", in_script=True),
    **_each("nvme_path", "from_pretrained(..., offload_folder=...)", in_script=True, under=_OFFLOAD),
    **_each("return_tuple", "return_dict=False in a call", in_script=True),
    **_each("min_out_tokens min_tokens", "generate(..., min_new_tokens=...)", in_script=True),
    **_each(
        "replace_with_kernel_inject enable_cuda_graph use_triton triton_autotune replace_method transposed_mode "
        "compile",
        "the fast path, with its fused kernels and CUDA graphs, is on by default; fast=false turns it off",
    ),
    **_each(
        "injection_policy injection_dict injection_policy_tuple triangular_masking tm config args mpu vocabulary_size",
        "how a model is split follows from its family",
    ),
    **_each(
        "tp_grain_size mpu tp_group dtype tp_overlap_comm vocab_parallel_lm_head vocab_parallel_ce_backend "
        "vocab_parallel_embedding injection_policy_tuple partition_config preset_model keep_module_on_host "
        "replace_with_kernel_inject kernel_inject",
        "how a model is split follows from its family",
        under="tensor_parallel.",
    ),
    **_each(
        "checkpoint checkpoint_config ckpt_config base_dir save_mp_checkpoint_path training_mp_size set_empty_params "
        "keep_module_on_host nebula datastates",
        "each rank reads its own slices of an ordinary Transformers checkpoint",
    ),
    **_each(
        "moe ep_size ep_group expert_group ep_mp_group expert_mp_group moe_experts moe_type expert_parallel "
        "use_data_before_expert_parallelism pipeline sequence_parallel_size data_parallel_size",
        "there is no expert, pipeline or sequence parallelism",
    ),
    **_each(
        "communication_data_type seq_parallel_communication_data_type prescale_gradients gradient_predivide_factor "
        "gradient_allreduce_op disable_allgather sparse_gradients data_types managed_gradient_accumulation",
        "how gradients are summed can't be tuned",
    ),
    **_each(
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer dump_state disable_python_gc memory_breakdown "
        "log_level autotuning hybrid_engine data_efficiency curriculum_learning compression_training elasticity aio "
        "sparse_attention progressive_layer_drop eigenvalue quantize_training graph_harvesting",
        "it configures DeepSpeed itself",
    ),
    **_each(
        "auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale "
        "fp16_master_weights_and_grads",
        "DeepSpeed's loss scaler is not used",
        under="fp16.",
    ),
    **_each(
        "check_overflow immediate_grad_update bf16_master_weights_and_grads bf16_optimizer_states",
        "DeepSpeed's optimizer is not used",
        under="bf16.",
    ),
    **_each(_STAGE_3, _SIZED, under=_ZERO),
    **_each(_STAGE_3, _SIZED, under=f"{_ZERO}stage3_"),
    **_each(
        "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions "
        "allgather_bucket_size overlap_comm sub_group_size round_robin_gradients parameter_alignment leaf_module "
        "memory_efficient_linear cpu_offload_use_pin_memory retain_gpu_grad_partition_until_step",
        _SIZED,
        under=_ZERO,
    ),
    **_each("buffer_count buffer_size max_in_cpu pin_memory", _SIZED, under=_OFFLOAD),
    **_each(_SAVING, "save_pretrained always writes whole weights", under=_ZERO),
    **_each(_SAVING, "save_pretrained always writes whole weights", under=f"{_ZERO}stage3_"),
    **_each("offload_optimizer cpu_offload zenflow reflow", "the optimizer's state stays on the device", under=_ZERO),
    **_each(
        "zero_hpz_partition_size zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients "
        "zeropp_loco_param mics_shard_size mics_hierarchical_params_gather",
        "there is no ZeRO++ or MiCS",
        under=_ZERO,
    ),
    **_each(
        "compute_grad_norm load_from_fp32_weights elastic_checkpoint ignore_unused_parameters legacy_stage1 "
        "pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings enable_sanity_checks "
        "save_muon_momentum_buffer_in_memory",
        "it configures DeepSpeed itself",
        under=_ZERO,
    ),
    **_each("activation qkv", "only weights are quantized", under="quant."),
    **_each("q_type q_groups", "weights take bitsandbytes' formats", under="quant.weight."),
    **_each("enabled num_bits q_type q_groups", "weights take bitsandbytes' formats", under="weight_quantization."),
}
