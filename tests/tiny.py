"""A tiny model of any type in the installed Transformers, made by shrinking its default config."""

import inspect

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY = 211
_HIDDEN, _HEADS, _HEAD, _LAYERS = 96, 6, 16, 2

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size "
    "unpadded_vocab_size",
    _HIDDEN: "hidden_size d_model n_embd n_embed emb_dim embed_dim dim embedding_size word_embed_proj_dim lru_width "
    "input_embedding_size output_embedding_size embedding_dim attention_hidden_size cross_attention_hidden_size "
    "out_hidden_size output_dim projection_dim output_proj_dims block_dim conv_dim hidden_dim",
    _HEADS: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads",
    3: "num_key_value_heads kv_n_heads num_kv_heads swa_num_key_value_heads num_global_key_value_heads",
    _HEAD: "head_dim d_kv d_head dim_head kv_channels v_head_dim swa_head_dim swa_v_head_dim global_head_dim "
    "index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input "
    "attention_head_size laurel_rank mamba_d_head mamba_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size "
    "chunk_size",
    32: "q_lora_rank kv_lora_rank o_lora_rank",
    88: "intermediate_size d_ff ffn_dim n_inner d_inner dff dim_ff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size prefix_dense_intermediate_size mlp_dim",
    56: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads "
    "linear_num_heads index_n_heads zero_expert_num",
    2: "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    12: "mamba_n_heads mamba_num_heads",
    192: "mamba_d_ssm",
    5: "sliding_window",
    256: "max_position_embeddings n_positions",
}
_SMALL = {name: value for value, names in _SIZES.items() for name in names.split()}
_DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "encoder_layers",
    "decoder_layers",
    "num_decoder_layers",
    "num_encoder_layers",
    "depth",
    "num_blocks",
]
_TOKENS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}

# Where shrinking is not enough, by the `model_type` of a config or of a part of one.
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_MULTIMODAL_ROPE = "qwen2_vl_text qwen2_5_vl_text glm4v_text glm_ocr_text paddleocr_vl_text cosmos3_edge_text"
SPECIAL = {
    **{name: {"rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}} for name in _MULTIMODAL_ROPE.split()},
    "chameleon": {"vocabulary_map": {"<image>": 5}},
    "emu3": {"vocabulary_map": {"<image>": 5, "<|extra_200|>": 6}},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "blip-2": {"image_token_index": 5},
    "instructblip": {"image_token_index": 5},
    "vision-encoder-decoder": {"decoder_start_token_id": 0},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "codegen": {"n_head": 12, "rotary_dim": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [4, 2, 2]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 3, "rope_theta": 100.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 56, "hidden_size": _HIDDEN, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffllama": {"num_key_value_heads": 2, "num_attention_heads": 4},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dory": {"sliding_window": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 12},
    "nemotron": {"num_key_value_heads": 3},
    "prophetnet": {"pad_token_id": 0},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_shape": (16, 16), "axial_pos_embds_dim": (32, 64)},
    "t5": {"decoder_start_token_id": 0},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # stock zeroes that row of the embedding after it has loaded it
    "zamba": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_head_dim": 32,
        "attention_hidden_size": 192,
    },
    "zaya": {"num_experts_per_tok": 1},
    **{name: {"head_dim": _HEAD} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}


def _shrunk(default):
    """The arguments for a small config like `default`."""
    config_class, values = type(default), {}
    fields = {name: vars(default)[name] for name in inspect.signature(config_class).parameters if name in vars(default)}
    depth = next((fields[name] for name in _DEPTHS if fields.get(name)), None)
    by_layer = {k: v for k, v in fields.items() if isinstance(v, list | tuple) and len(v) == depth and depth > 2}
    # One layer of each kind.
    kinds = [str([v[layer] for k, v in by_layer.items() if k != "layers"]) for layer in range(depth or 0)]
    layers = sorted({0, 1, *map(kinds.index, kinds)})[:4] if by_layer else range(_LAYERS)
    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            arguments = _shrunk(value)
            values[name] = arguments | ({"model_type": value.model_type} if value.model_type else {})
        elif name in _DEPTHS and value:
            values[name] = len(layers)
        elif name in by_layer:
            values[name] = [_SMALL.get(name, value[layer]) for layer in layers]
        elif name in _SMALL and isinstance(value, int) and value > 0:
            values[name] = _SMALL[name]
        elif name in _TOKENS:
            values[name] = _TOKENS[name]
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int):
            values[name] = 3 + value % 7
    if "intermediate_size" in fields and fields["intermediate_size"] is None:
        values["intermediate_size"] = _SMALL["intermediate_size"]
    if "kv_lora_rank" in values:
        values |= {"num_key_value_heads": _HEADS} | ({"head_dim": 8} if "head_dim" in values else {})
    return values | SPECIAL.get(config_class.model_type, {})


def tiny_config(model_type, causal=False, **changes):
    default = CONFIG_MAPPING[model_type]()
    if causal and getattr(default, "is_decoder", None) is False:
        changes = {"is_decoder": True} | changes
    return type(default)(**_shrunk(default) | changes)


def tiny_model(auto_class, config):
    """Its biases are not zero, and its weights are large enough that a wrong slice changes the tokens."""
    with torch.device("meta"):
        if (size := auto_class.from_config(config).num_parameters()) > 40_000_000:
            raise ValueError(f"it still has {size:,} parameters")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class.from_config(config, dtype=torch.float32).eval()
        for name, parameter in model.named_parameters():
            if not parameter.is_floating_point():
                continue
            if parameter.ndim > 1 and "norm" not in name:
                parameter.normal_(0, 1 / parameter.shape[-1] ** 0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model
