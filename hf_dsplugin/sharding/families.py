"""What we know about each family, as data: Transformers' own `base_model_tp_plan`, our entries and the user's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from hf_dsplugin.errors import SettingError, unknown_name
from hf_dsplugin.sharding.architectures import Architecture, Role, family_of

Roles = dict[str, Role]


def _roles(under: str = "", **names: str) -> Roles:
    """Each role, in lower case, with the names that have it."""
    return {f"{under}.{name}".lstrip("."): Role[role.upper()] for role in names for name in names[role].split()}


def _attention(under: str, out: str = "o_proj") -> Roles:
    """The names that most families use."""
    return _roles(
        under,
        query="q_proj q_b_proj q_gate_proj kv_b_proj q_norm q_layernorm query_layernorm sinks",
        key_value="k_proj v_proj k_norm k_layernorm key_layernorm v_norm",
        attention_out=out,
        whole="q_a_proj q_a_layernorm kv_a_proj_with_mqa kv_a_layernorm k_rope_only_layernorm indexer",
    )


def _mlp(up: str, down: str, under: str = "") -> Roles:
    return _roles(under, mlp_in=up, mlp_out=down)


_GATED_MLP = _mlp("gate_proj up_proj", "down_proj")
_GATE_UP = _roles(gate_up="gate_up_proj", mlp_out="down_proj")
_LLAMA = _attention("self_attn") | _roles("self_attn", query="g_proj gate_proj")  # some gate each head's result
_FC = _mlp("fc1", "fc2")
_BART = _attention("self_attn", "out_proj") | _attention("encoder_attn", "out_proj") | _FC
_GPT_MLP = _mlp("c_fc", "c_proj", "mlp")
_GPT2 = _roles("attn", qkv="c_attn", attention_out="c_proj") | _GPT_MLP
_NEOX = _roles(qkv_by_group="query_key_value", attention_out="attention.dense self_attention.dense self_attn.dense")
_NEOX |= _mlp("dense_h_to_4h", "dense_4h_to_h")
_T5 = _roles(query="q relative_attention_bias", key_value="k v", attention_out="o") | _mlp("wi wi_0 wi_1", "wo")
_BERT = _roles(query="self.query", key_value="self.key self.value", mlp_in="intermediate.dense", mlp_out="output.dense")
_BERT |= _roles(attention_out="attention.output.dense crossattention.output.dense")
_MAMBA = _roles(gathered="in_proj mamba.out_proj mixer.out_proj conv.out_proj")

# In some release, most of these have no plan, or one that keeps their heads together.
_NAMED_AS_LLAMA = """
    llama mistral qwen2 qwen3 afmoe axk1 bailing_hybrid deepseek_v3 flex_olmo flint gpt_oss granitemoe granitemoeshared
    hunyuan_v1_dense hunyuan_v1_moe kimi_linear minimax_m2 mistral4 mistral_large4 muse_spark nemotron olmo2 olmo3
    olmo_hybrid olmoe phimoe qwen4 stablelm step3p7 youtu
"""

# By the name of the package in `transformers.models`. An entry adds to the family's own plan, and overrules it.
_ENTRIES = {
    _NAMED_AS_LLAMA: Architecture(_LLAMA),
    "phi3 phi4_multimodal": Architecture(_roles("self_attn", qkv="qkv_proj", attention_out="o_proj") | _GATE_UP),
    "glm glm4 glm4v glm_ocr": Architecture(_GATE_UP),
    "minimax_m3_vl": Architecture(_LLAMA | _GATE_UP),
    "bitnet": Architecture(_LLAMA | _roles(query="attn_sub_norm", mlp_in="ffn_sub_norm")),
    "mamba mamba2 falcon_mamba jamba bamba falcon_h1 nemotron_h": Architecture(_LLAMA | _MAMBA),
    "granitemoehybrid": Architecture(_LLAMA | _MAMBA | _roles(gate_up="input_linear", mlp_out="output_linear")),
    "lfm2 lfm2_moe lfm3": Architecture(_attention("self_attn", "out_proj") | _MAMBA | _mlp("w1 w3", "w2")),
    "t5gemma mllama": Architecture(_LLAMA | _attention("cross_attn")),
    # Its MLP keeps the gates that stand out among all of them.
    "gemma3n": Architecture(_roles(embedding="embed_tokens_per_layer", gathered="gate_proj up_proj down_proj")),
    "gemma4": Architecture(_roles(embedding="embed_tokens_per_layer"), whole_vocabulary=True),
    "qwen4_exp qwen4_moe diffusion_gemma": Architecture(_LLAMA, whole_vocabulary=True),
    "opt bart mbart plbart marian pegasus blenderbot blenderbot_small m2m_100 whisper xglm biogpt": Architecture(_BART),
    "gpt2": Architecture(_GPT2),
    "gpt_bigcode": Architecture(_GPT2 | _roles("attn", qkv_by_group="c_attn")),
    "gpt_neo": Architecture(_attention("attention", "out_proj") | _GPT_MLP),
    "gptj": Architecture(_attention("attn", "out_proj") | _mlp("fc_in", "fc_out")),
    "codegen": Architecture(_roles("attn", gathered="qkv_proj out_proj") | _mlp("fc_in", "fc_out")),
    "gpt_neox gpt_neox_japanese persimmon": Architecture(_NEOX | _roles(whole="q_layernorm k_layernorm dense_bias")),
    "bloom": Architecture(_NEOX, per_head_arguments=("alibi",), refused_settings=("slow_but_exact",)),
    "falcon": Architecture(_NEOX, per_head_arguments=("alibi", "attention_mask")),
    "mpt": Architecture(_roles("attn", qkv="Wqkv", attention_out="out_proj"), per_head_arguments=("position_bias",)),
    "t5 mt5 umt5 switch_transformers": Architecture(_T5),
    "bert bert_generation roberta xlm_roberta xlm_roberta_xl camembert electra ernie data2vec megatron_bert rembert "
    "roc_bert roberta_prelayernorm": Architecture(_BERT),
    # Its heads are computed in pairs, from opposite halves.
    "diffllama": Architecture(_roles("self_attn", gathered="q_proj k_proj v_proj o_proj")),
}
FAMILIES = {family: entry for families, entry in _ENTRIES.items() for family in families.split()}

_registered: dict[str, Architecture] = {}  # by model type


def register_family(model_type: str, roles: Mapping[str, str] | None = None, *, like: str | None = None) -> None:
    """Says how to split a family for tensor parallelism. Call it on every rank, before the load.

    Args:
        model_type: As in the model's config.json. It may be remote code.
        roles: The end of a module's name, and its role, such as `{"attn.wq": "query"}`.
        like: A model type that we know, whose description `roles` adds to.
    """
    known = [role.name.lower() for role in Role if role is not Role.EXPERTS]  # those are told by their interface
    base = Architecture() if like is None else _by_model_type(like)
    if base is None:
        raise unknown_name("family, or one that we can't split:", str(like), CONFIG_MAPPING_NAMES.keys() - {like})
    if not (isinstance(model_type, str) and isinstance(roles or {}, Mapping) and (roles or like)):
        raise SettingError("register_family takes a model type, and a dict of roles or a family that it is `like`.")
    for role in (roles or {}).values():
        if str(role).lower() not in known:
            raise unknown_name("role", str(role), known)
    own = {name: Role[role.upper()] for name, role in (roles or {}).items()}
    _registered[model_type] = replace(base, roles={**base.roles, **own}, required=(*own,))


def registered(model: PreTrainedModel) -> Architecture | None:
    return _registered.get(model.config.model_type)


def architecture_of(model: PreTrainedModel) -> Architecture | None:
    """Of one model, or of one of the models inside it. Remote code's plan is often a copy that nobody has run."""
    if (own := registered(model)) or not (family := family_of(type(model))):
        return own
    return _described(type(model.config), family)


def _by_model_type(model_type: str) -> Architecture | None:
    config_class = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING_NAMES else None
    return config_class and _described(config_class, family_of(config_class))


def _described(config_class: Any, family: str) -> Architecture | None:
    entry, tp_plan = FAMILIES.get(family), config_class.base_model_tp_plan
    if not (entry or tp_plan):
        return None
    entry = entry or Architecture()
    planned = Architecture(_read_plan(tp_plan or {}))
    kept = {name: role for name, role in planned.roles.items() if entry.role_of(name) is None}
    return replace(entry, roles={**_GATED_MLP, **kept, **entry.roles})


def _read_plan(tp_plan: Mapping[str, str]) -> Roles:
    """A plan says which way to cut, but not where heads end, so attention is split only under names that say."""
    roles = dict.fromkeys(tp_plan, Role.GATHERED)
    for out in (name for name, style in tp_plan.items() if style == "rowwise"):
        parent, _, out_name = out.rpartition(".")
        styles = {name: style for name, style in tp_plan.items() if name.rpartition(".")[0] == parent}
        columns = [name for name, style in styles.items() if style in ("colwise", "unit_colwise")]
        attention = _attention(parent, out_name)
        if any(attention.get(name) is Role.QUERY for name in columns):
            gathers = {name: Role.GATHERED for name, style in styles.items() if "gather" in style}
            roles |= dict.fromkeys(columns, Role.QUERY) | attention | gathers
        elif columns and "att" not in parent:
            roles |= dict.fromkeys(columns, Role.MLP_IN) | {out: Role.MLP_OUT}
    return roles
