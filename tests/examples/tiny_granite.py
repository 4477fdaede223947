"""The config and the tensors' shapes of a Granite with one small block."""

CONFIG = {
    "model_type": "granitemoe",
    "num_hidden_layers": 1,
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 4,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100,
    "attention_multiplier": 0.5,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 2,
    "eos_token_id": -1,
}
BLOCK = {
    "input_layernorm": (8,),
    "post_attention_layernorm": (8,),
    **{f"self_attn.{part}_proj": (8, 8) for part in "qkvo"},
    "block_sparse_moe.router.layer": (3, 8),
    "block_sparse_moe.input_linear": (3, 8, 8),
    "block_sparse_moe.output_linear": (3, 8, 4),
}
SHAPES = {"embed_tokens": (11, 8), "norm": (8,)} | {f"layers.0.{n}": s for n, s in BLOCK.items()}
