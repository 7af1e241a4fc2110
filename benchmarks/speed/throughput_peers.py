"""The peers of `throughput`, each in the settings that may be its fastest."""

import importlib.util

DEFAULTS = "TRL, defaults"
UNSLOTH = "Unsloth"


def _lean(batch, size, **more):
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": batch // size}
    return sizes | {"activation_checkpointing": False} | more


def trl_settings(batch, on_gpu, search, brief):
    """By name, SFTConfig's options. `batch` is one rank's."""
    usual = min(batch, 8)
    found = {DEFAULTS: _lean(batch, usual, activation_checkpointing=True)}
    if on_gpu and importlib.util.find_spec("liger_kernel"):
        found["TRL with Liger, no recomputation"] = _lean(batch, usual, use_liger_kernel=True)
        for size in sorted({usual, batch}):
            name = f"TRL with Liger, batch {size}, no recomputation or padding"
            found[name] = _lean(batch, size, use_liger_kernel=True, padding_free=True)
    if brief:
        return found
    if not on_gpu:
        found["TRL, batch 1, no recomputation"] = _lean(batch, 1)
    if on_gpu or search:
        for size in sorted({2, usual}):
            found[f"TRL, batch {size}, no recomputation"] = _lean(batch, size)
            found[f"TRL, batch {size}, no recomputation or padding"] = _lean(batch, size, padding_free=True)
    return found


def hybrid_settings(batch, on_gpu, search):
    """Without padding, examples stay apart only in the fast kernels."""
    sizes = [2, 8] if on_gpu else [1, 2, 8] if search else [1]
    found = {f"TRL, batch {size}, no recomputation": _lean(batch, size) for size in sizes}
    if on_gpu and all(map(importlib.util.find_spec, ("fla", "causal_conv1d"))):
        found["TRL, batch 8, no recomputation or padding"] = _lean(batch, 8, padding_free=True)
    return found


def expert_settings(batch):
    """PEFT adds the adapter to all experts in each pass, so few large passes suit it best."""
    usual = min(batch, 8)
    return {
        DEFAULTS: _lean(batch, usual, activation_checkpointing=True),
        f"TRL, batch {usual // 2}, no recomputation": _lean(batch, usual // 2),
    }


def dpo_settings(batch, every):
    """The first is the fastest on a CPU. Its padding-free mode is switched off in TRL 1.20."""
    found = {
        f"TRL, batch {size}, no recomputation, reference ahead": _lean(
            batch, size, precompute_ref_log_probs=True
        )
        for size in (sorted({1, 2, min(batch, 8)}) if every else [1])
    }
    return found | ({DEFAULTS: _lean(batch, min(batch, 8), activation_checkpointing=True)} if every else {})


def unsloth_settings(batch):
    """It leaves out the padding by itself."""
    return {
        f"{UNSLOTH}, batch {batch}": _lean(batch, batch, activation_checkpointing=True),
        f"{UNSLOTH}, no recomputation": _lean(batch, min(batch, 8)),
    }
