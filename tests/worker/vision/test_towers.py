"""Each vision tower against `transformers`, in float32."""

import pytest

from support.engine import Engine
from support.vision import ask, picture, reference_answers, reference_prompt_scores, save_vision_model, text


@pytest.mark.parametrize(
    ("model_type", "kernels"),
    [("idefics3", "auto"), ("smolvlm", "torch"), ("mistral3", "auto"), ("mistral3", "torch")],
)
def test_several_images_over_several_turns(tmp_path, model_type, kernels):
    folder = save_vision_model(tmp_path, model_type)
    engine = Engine.of(folder, cpu_kernels=kernels, step_tokens=12, max_sequences=4)
    parts = [text(5), picture(model_type, 0, 5), text(2, 1), picture(model_type, 1, 1), text(7, 2)]
    for turn in range(2):
        outcome = ask(engine, parts, score_prompt=not turn)
        assert outcome.seqs == reference_answers(folder, parts)
        if not turn:
            assert outcome.prompt_scores == pytest.approx(reference_prompt_scores(folder, parts), abs=2e-4)
        parts += [outcome.tokens, text(3, 3), picture(model_type, 2, 3), text(4, 4)]
    assert outcome.cached_tokens >= 32
