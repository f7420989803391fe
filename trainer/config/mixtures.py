"""The architectures that the moe stage takes. Its checks read this without importing torch."""

MIXTURES = ("granitemoe", "mixtral", "olmoe", "openmoe", "qwen2_moe", "qwen3_moe")
# The mixture that has the same attention and norms as each dense architecture.
UPCYCLED = {"llama": "mixtral", "mistral": "mixtral", "qwen2": "qwen2_moe", "qwen3": "qwen3_moe"}
UPCYCLED_EXPERTS = 4  # Unless `num_experts` is given.


def is_published_openmoe(config: object) -> bool:
    """Whether a config.json is one of ColossalAI's, which give Llama as their model type."""
    match config:
        case {"architectures": ["OpenMoeForCausalLM"], **rest}:
            return rest.get("model_type") != "openmoe"
    return False
