"""Tells a speech model by its files, for the supervisor and the tokenizer."""

from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.speech import SpeechTask
from octavo.protocol.storage.model_files import ModelFiles


def speech_tasks(settings: Settings, files: ModelFiles) -> tuple[SpeechTask, ...]:
    """None of them for a model that takes no sound."""
    if (files.read_json("config.json") | settings.hf_overrides).get("model_type") != "whisper":
        return ()
    stored = files.read_json("generation_config.json", required=False)
    translates = stored.get("is_multilingual", True) and "translate" in (stored.get("task_to_id") or ())
    return ("transcribe", "translate") if translates else ("transcribe",)
