"""Today's families train with default settings. `python -m tests.trainer.families` tries all others."""

import pytest

from tests.trainer.families import checking, shrinking

FAMILIES = [
    *(
        "qwen3",
        "qwen3_moe",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen4",
        "qwen4_moe",
        "qwen2_5_vl",
        "qwen3_vl",
        "gemma3",
    ),
    *("gemma4", "gpt_oss", "nemotron_h", "glm4_moe", "glm_moe_dsa", "deepseek_v3", "deepseek_v4", "mistral3"),
    *("granitemoe", "granitemoehybrid", "falcon_h1"),
]


@pytest.mark.long
@pytest.mark.parametrize("method", checking.METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_resumes_and_exports(new_job, once, family, method):
    folder = once(f"family-{family}", lambda folder: shrinking.build(folder, family))

    checking.check(new_job, folder, method)
