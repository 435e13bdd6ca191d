"""The deployment that `chat` and `batch` talk to: one that is running, or one that is started for them."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import octavo
from octavo import AsyncClient
from octavo.protocol.client.keywords import Keywords, make_options
from octavo.protocol.client.model import ModelClient
from octavo.protocol.client.models import ModelSet
from octavo.protocol.config import deployments
from octavo.protocol.config.models import each_model, with_models
from octavo.protocol.config.settings import Settings, parse_settings
from octavo.protocol.errors import OctavoError, OverloadedError, RequestError
from octavo.services.cli.generation_flags import FLAG_NAMES
from octavo.services.cli.settings_flags import flag_name
from octavo.services.serving.generation import GenerationRequest, generate
from octavo.services.serving.models import connect


class Target:
    def __init__(self, command: str, model: str | None, settings: dict[str, Any], typed: Collection[str]) -> None:
        """Chooses the deployment. `typed` names the flags on the command line, which count for more than variables."""
        live = [record.name for record in deployments.list_deployments()]
        name = settings.get("name")
        # The name of the running deployment, or None if one is to be started.
        self.running: str | None = None
        # The model of that deployment, if one was chosen.
        self._model: str | None = None
        if name and (not model or name in live) and (name in live or not settings.get("models")):
            self.running, self._model = name, model if "model" in typed and model != name else None
        elif model in live:
            self.running = model
        elif not (model or settings.get("models")) and len(live) == 1:
            [self.running] = live
        elif not (model or settings.get("models")):
            running = ", ".join(live) or "none"
            raise OctavoError(f"give a model to start, or --name for a running deployment. Running now: {running}")
        if self.running is None:
            # It gets a private name, or the next command for the same model would connect to it.
            self._given = with_models({"name": f"{command}-{os.getpid()}", **settings}, [model] if model else [])
            self.settings = each_model(parse_settings(self._given))[0]
            return
        unused = {*typed} & {*Settings.__struct_fields__, "config"} - {"name" if self.running == name else "", "model"}
        if unused:
            flag = flag_name(min(unused))
            raise OctavoError(f"{flag} would have no effect, since {self.running!r} is already running")
        models = ModelSet(ModelClient, Path(deployments.find_deployment(self.running).folder), None, command)
        if (chosen := models.get(self._model) if self._model else models.default) is None:
            raise models.unknown(self._model or "")
        self.settings = chosen.settings

    def implied_adapter(self) -> str | None:
        """The one `--lora` of a deployment that is started for this command."""
        if self.running is None and len(self.settings.lora) > 1:
            raise OctavoError("there are several --lora, so choose one with --adapter")
        return None if self.running else next(iter(self.settings.lora), None)

    async def open(self, keywords: Keywords, commit: str | None = None, may_pool: bool = False) -> AsyncClient:
        """Connects, or starts the model, at the hub's `commit` if one is given.

        It validates `keywords` with a request that is aborted once accepted, so that a bad flag fails early.
        With `may_pool`, a pooling model is left for the caller to check.
        """
        if self.running:
            client = await octavo.connect_async(self.running, self.settings.public_model_name)
        else:
            pinned: dict[str, Any] = {"revision": commit} if commit else {}
            client = await octavo.serve_async(**self._given | pinned)
        try:
            with contextlib.suppress(OverloadedError):
                probe = GenerationRequest([[0]], make_options(keywords), stream=True)
                async with connect(client.name, client.model) as model:
                    if not (may_pool and model.info.pooling):
                        async with generate(model, probe) as group:
                            await group.wait_until_accepted()
        except BaseException as error:
            await client.__aexit__()
            raise error.with_field_names(FLAG_NAMES) if isinstance(error, RequestError) else error from None
        return client
