"""`octavo load`, `octavo unload` and `octavo status`: the models of a running deployment."""

import json
from typing import Annotated, Any

from typer import Argument, Option

import octavo
from octavo.protocol.config import deployments
from octavo.protocol.errors import OctavoError
from octavo.services.cli.console import print_table

Name = Annotated[str, Argument(help="The deployment, as `octavo ps` lists it.")]


def load(
    name: Name,
    model: Annotated[str, Argument(help="A hub id or folder, or the name of a table in the configuration file.")],
    **settings: Any,
) -> None:
    """Add a model to a running deployment, and wait until it is ready."""
    with octavo.connect(name, wait=False) as client:
        client.load_model(model, **settings)


def unload(
    name: Name,
    model: Annotated[str, Argument(help="The model's name, as `octavo status` lists it.")],
    now: Annotated[bool, Option("--now", help="End its open requests with an error.")] = False,
) -> None:
    """Remove a model once its open requests have ended, and wait until its processes are gone."""
    with octavo.connect(name, wait=False) as client:
        client.unload_model(model, drain=not now)


def status(
    name: Annotated[str | None, Argument(help="The deployment. By default, the only one that is running.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """List a deployment's models, with the state and the load of each."""
    if name is None:
        if len(live := [record.name for record in deployments.list_deployments()]) != 1:
            raise OctavoError(f"name the deployment. Running now: {', '.join(live) or 'none'}")
        [name] = live
    with octavo.connect(name, wait=False) as client:
        models = client.models()
    if as_json:
        print(json.dumps(models))
        return
    rows = [["NAME", "STATE", "REPLICAS", "RUNNING", "WAITING", "KV CACHE", "ERROR"]]
    for one in models:
        used = f"{one['kv_pages_in_use'] / one['kv_pages']:.0%}" if one["kv_pages"] else "-"
        counts = (str(one[key]) for key in ("replicas", "running", "waiting"))
        rows.append([one["name"], one["state"], *counts, used, one["error"] or "-"])
    print_table(rows)
