"""Config values for tiny models of popular transformers model types."""

VOCABULARY_SIZE = 512

_BASE = {
    "vocab_size": VOCABULARY_SIZE,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "hidden_size": 32,
    "initializer_range": 0.1,
}
_HEADS = dict(_BASE, num_attention_heads=4, max_position_embeddings=512)
_GROUPED_HEADS = dict(_HEADS, intermediate_size=48, num_key_value_heads=2, head_dim=8)
MULTI_HEAD = dict(_HEADS, num_hidden_layers=2)
DENSE = dict(_GROUPED_HEADS, num_hidden_layers=2)
_UNGROUPED = dict(MULTI_HEAD, intermediate_size=48)
_SLIDING = dict(DENSE, sliding_window=256, layer_types=["sliding_attention", "full_attention"])
_HYBRID_LAYERS = ["linear_attention", "full_attention"]

_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_QWEN_SHARED_EXPERTS = dict(_QWEN_EXPERTS, shared_expert_intermediate_size=24)
_ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "n_group": 1,
    "topk_group": 1,
}

_MAMBA = dict(DENSE, mamba_n_heads=8, mamba_d_head=8, mamba_d_state=8, mamba_chunk_size=16)
_DELTA_NET = dict(
    DENSE,
    layer_types=_HYBRID_LAYERS,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
_MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
_QWEN_VL_TEXT = dict(DENSE, rope_parameters=_MULTIMODAL_ROPE)
_QWEN3_5 = dict(_DELTA_NET, rope_parameters=_MULTIMODAL_ROPE, head_dim=32)
_PER_LAYER_INPUT = dict(_SLIDING, vocab_size_per_layer_input=VOCABULARY_SIZE, hidden_size_per_layer_input=8)
_GEMMA4 = dict(_PER_LAYER_INPUT, global_head_dim=16, final_logit_softcapping=30.0)

_VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
_QWEN2_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_QWEN3_VISION = dict(_QWEN2_VISION, num_position_embeddings=16, patch_size=4)

DENSE_CONFIGS = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "glm4", "olmo2", "smollm3"], DENSE),
    **dict.fromkeys(["gemma2", "gemma3_text", "olmo3", "cohere2"], _SLIDING),
    **dict.fromkeys(["gpt_neox", "phi"], _UNGROUPED),
    "gpt2": MULTI_HEAD,
    "opt": dict(MULTI_HEAD, ffn_dim=48, word_embed_proj_dim=32, init_std=0.1),
    "phi3": dict(_UNGROUPED, original_max_position_embeddings=512),
    "ministral3": dict(DENSE, max_position_embeddings=262144),
    "qwen3": dict(DENSE, tie_word_embeddings=True),
    "granite": dict(DENSE, logits_scaling=8.0, embedding_multiplier=12.0, residual_multiplier=0.22),
    "gemma3n_text": dict(
        _PER_LAYER_INPUT, num_kv_shared_layers=0, laurel_rank=4, activation_sparsity_pattern=[0.95, 0.0]
    ),
    "gemma4_text": _GEMMA4,
}
EXPERT_CONFIGS = {
    "mixtral": DENSE | _LOCAL_EXPERTS,
    "qwen2_moe": DENSE | _QWEN_SHARED_EXPERTS,
    "qwen3_moe": DENSE | _QWEN_EXPERTS,
    "glm4_moe": DENSE | _ROUTED_EXPERTS,
    "llama4_text": dict(DENSE, intermediate_size_mlp=48, num_local_experts=4),
    "gpt_oss": dict(_SLIDING | _LOCAL_EXPERTS, max_position_embeddings=131072),
    "deepseek_v3": dict(
        _UNGROUPED | _ROUTED_EXPERTS,
        num_key_value_heads=4,
        first_k_dense_replace=1,
        kv_lora_rank=8,
        q_lora_rank=16,
        qk_rope_head_dim=4,
        qk_nope_head_dim=8,
        v_head_dim=8,
    ),
}
MULTIMODAL_CONFIGS = {
    "mistral3": {"text_config": dict(DENSE, model_type="mistral"), "vision_config": dict(_VISION, head_dim=8)},
    "gemma3": {
        "text_config": _SLIDING,
        "vision_config": dict(_VISION, vision_use_head=False),
        "mm_tokens_per_image": 4,
    },
    "gemma4": {"text_config": _GEMMA4},
    "qwen2_5_vl": {"text_config": _QWEN_VL_TEXT, "vision_config": dict(_QWEN2_VISION, fullatt_block_indexes=[0])},
    "qwen3_vl": {"text_config": _QWEN_VL_TEXT, "vision_config": dict(_QWEN3_VISION, deepstack_visual_indexes=[0])},
}
# Types with recurrent or convolutional layers. Some are also multimodal or have experts.
RECURRENT_CONFIGS = {
    "qwen3_next": _DELTA_NET | _QWEN_SHARED_EXPERTS,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5": {"text_config": _QWEN3_5, "vision_config": _QWEN3_VISION},
    "qwen3_5_moe": {"text_config": _QWEN3_5 | _QWEN_SHARED_EXPERTS, "vision_config": _QWEN3_VISION},
    "granitemoehybrid": dict(_MAMBA | _LOCAL_EXPERTS, shared_intermediate_size=24, layer_types=_HYBRID_LAYERS),
    "falcon_h1": dict(_MAMBA, mamba_d_ssm=64),
    "lfm2": dict(DENSE, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    "nemotron_h": dict(
        _GROUPED_HEADS | _ROUTED_EXPERTS,
        layers_block_type=["linear_attention", "moe", "full_attention", "mlp"],
        moe_shared_expert_intermediate_size=24,
        mamba_num_heads=8,
        mamba_head_dim=8,
        ssm_state_size=8,
        n_groups=1,
        chunk_size=16,
    ),
    "mamba2": dict(_BASE, num_hidden_layers=2, num_heads=8, head_dim=8, state_size=8, n_groups=1, chunk_size=16),
}
MODEL_CONFIGS = DENSE_CONFIGS | EXPERT_CONFIGS | MULTIMODAL_CONFIGS | RECURRENT_CONFIGS
