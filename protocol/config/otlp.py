"""Reads `--otlp-traces-endpoint` and the standard variables. No error quotes the endpoint, which may hold a key."""

import base64
import os
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

_GRPC_PORT, _HTTP_PORT = 4317, 4318
_FORMS = "grpc://HOST:4317, grpcs://HOST:4317, http://HOST:4318/v1/traces or https://HOST/v1/traces"
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_INSECURE_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "OTEL_EXPORTER_OTLP_INSECURE")


@dataclass(frozen=True)
class Collector:
    # HOST:PORT, which is all that a log may show.
    address: str
    uses_tls: bool
    # None for gRPC.
    http_url: str | None = field(repr=False)
    # The header for the endpoint's USER:PASSWORD.
    authorization: str | None = field(repr=False)


def split_endpoint(endpoint: str) -> SplitResult:
    """Raises a `ValueError` if it has none of the forms. A bare HOST:PORT is taken as gRPC's."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        is_valid = url.scheme in ("", "grpc", "grpcs", "http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    # An @ after the host means that a password had a character in it that ended the host early.
    if not is_valid or " " in endpoint or not endpoint.isprintable() or "@" in url.path + url.query + url.fragment:
        raise ValueError(f"otlp_traces_endpoint: must be {_FORMS}, with any password percent-encoded")
    return url


def find_collector(endpoint: str) -> Collector:
    url = split_endpoint(endpoint)
    credentials, _, host = url.netloc.rpartition("@")
    authorization = f"Basic {base64.b64encode(unquote(credentials).encode()).decode()}" if credentials else None
    insecure = next(filter(None, map(os.environ.get, _INSECURE_VARIABLES)), "true")
    uses_tls = url.scheme in ("grpcs", "https") or (url.scheme != "http" and insecure.lower() == "false")
    if _uses_grpc(url):
        return Collector(
            host if url.port else f"{host}:{443 if uses_tls else _GRPC_PORT}", uses_tls, None, authorization
        )
    path = url.path if url.path.strip("/") else "/v1/traces"
    http_url = url._replace(scheme="https" if uses_tls else "http", netloc=host, path=path).geturl()
    return Collector(host, uses_tls, http_url, authorization)


def _uses_grpc(url: SplitResult) -> bool:
    """gRPC is the default, as in vLLM and TGI, unless the endpoint has the look of OTLP over HTTP."""
    variable = next((name for name in _PROTOCOL_VARIABLES if os.environ.get(name)), None)
    if variable is None:
        looks_like_http = url.port == _HTTP_PORT or (url.port != _GRPC_PORT and bool(url.path.strip("/")))
        return url.scheme.startswith("grpc") or not looks_like_http
    if (protocol := os.environ[variable].strip()) not in ("grpc", "http/protobuf"):
        raise ValueError(f"{variable} must be grpc or http/protobuf, and not {protocol!r}")
    if protocol != "grpc" and url.scheme.startswith("grpc"):
        raise ValueError(f"{variable} is {protocol}, and --otlp-traces-endpoint begins with {url.scheme}://")
    return protocol == "grpc"
