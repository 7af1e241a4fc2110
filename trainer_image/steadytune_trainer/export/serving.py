"""What vLLM refuses in an adapter, so that the export can say so before a server does."""

from peft import LoraConfig

VLLM_MOST_RANK = 512


def vllm_notes(config: LoraConfig, *, has_merged: bool) -> list[str]:
    refused = {
        "DoRA": config.use_dora,
        "layers that are trained in full": config.modules_to_save,
        "trained rows for single tokens": config.trainable_token_indices,
        f"a rank above {VLLM_MOST_RANK}": config.r > VLLM_MOST_RANK,
    }
    if not (found := [name for name, applies in refused.items() if applies]):
        return []
    way = (
        "Serve merged/, which spec.export.merge writes."
        if has_merged
        else "Set spec.export.merge, or run `steadytune export --merge`, and serve the merged model."
    )
    return [f"vLLM refuses an adapter with {' or '.join(found)}. {way}"]
