"""Model shapes: the config and the tensors of each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int
    shards: int
    tied: bool = False
    head_width: int | None = None

    def config(self) -> dict:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            **({"head_dim": self.head_width} if self.head_width else {}),
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        }

    def tensors(self) -> dict[str, tuple[int, ...]]:
        width = self.head_width or self.hidden // self.heads
        queries, kv = width * self.heads, width * self.kv_heads
        layer = {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (kv, self.hidden),
            "self_attn.v_proj": (kv, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }
        return {
            "model.embed_tokens.weight": (self.vocab, self.hidden),
            **{f"model.layers.{i}.{name}.weight": size for i in range(self.layers) for name, size in layer.items()},
            "model.norm.weight": (self.hidden,),
            **({} if self.tied else {"lm_head.weight": (self.vocab, self.hidden)}),
        }


@dataclass(frozen=True)
class OtherShape:
    """Of a family other than Llama."""

    model_type: str
    values: dict
    shards: int = 4

    def config(self) -> dict:
        return {"model_type": self.model_type, "dtype": "bfloat16", **self.values}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

        config = AutoConfig.for_model(self.model_type, **self.values)
        with torch.device("meta"):
            model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config)
        return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def _sizes(hidden: int, layers: int, heads: int, **others: object) -> dict:
    return {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads, **others}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_GEMMA = {"intermediate_size": 6912, "num_key_value_heads": 1, "vocab_size": 262144, "sliding_window": 512}
_T5 = {"d_model": 1024, "d_ff": 2816, "num_layers": 24, "num_heads": 16, "feed_forward_proj": "gated-gelu"}

SHAPES: dict[str, Shape | OtherShape] = {
    "tiny": Shape(hidden=256, intermediate=512, layers=2, heads=4, kv_heads=2, vocab=1024, shards=2),
    # SmolLM2-135M, but with heads that divide by two: Transformers' tensor parallelism cannot split its nine.
    "135m": Shape(hidden=576, intermediate=1536, layers=30, heads=6, kv_heads=2, vocab=49152, shards=1, tied=True),
    # Llama-3.2-1B
    "1b": Shape(hidden=2048, intermediate=8192, layers=16, heads=32, kv_heads=8, vocab=128256, shards=4, tied=True),
    # 2.8 GB, for the memory that a CPU rank needs to load
    "1.4b": Shape(hidden=2048, intermediate=8192, layers=21, heads=32, kv_heads=8, vocab=32000, shards=3),
    # Llama-3.1-8B
    "8b": Shape(hidden=4096, intermediate=14336, layers=32, heads=32, kv_heads=8, vocab=128256, shards=14),
    # Llama-3.1-70B
    "70b": Shape(hidden=8192, intermediate=28672, layers=80, heads=64, kv_heads=8, vocab=128256, shards=30),
    # What one of its four ranks holds
    "70b-quarter": Shape(
        8192, intermediate=7168, layers=80, heads=16, kv_heads=2, vocab=32064, shards=8, head_width=128
    ),
    "gemma3-1b": OtherShape("gemma3_text", _sizes(1152, 26, 4, **_GEMMA)),
    "phi3-mini": OtherShape("phi3", {}),
    "opt-1.3b": OtherShape("opt", _sizes(2048, 24, 32, ffn_dim=8192)),
    # Qwen3-30B-A3B, with 12 of its 48 layers
    "qwen3-moe": OtherShape("qwen3_moe", _sizes(2048, 12, 32, num_key_value_heads=4, head_dim=128, **_EXPERTS), 12),
    "flan-t5-large": OtherShape("t5", _T5 | {"decoder_start_token_id": 0}),
}
