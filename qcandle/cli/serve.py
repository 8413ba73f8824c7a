"""`qcandle serve`"""

import dataclasses
import re
import signal
import socket
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from qcandle.cli import console, options
from qcandle.errors import InputError, access_error
from qcandle.server.settings import USUAL_BODY_BYTES, USUAL_CONTEXT, Settings


def _origin(text: str) -> str:
    """As a browser writes it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*?#\s]+", origin):
        raise BadParameter(f"{text!r} is no origin, such as http://localhost:3000", param_hint="--cors-origin")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _by_name(sources: list[str], given: list[str]) -> dict[str, str]:
    if len(given) > len(sources):
        raise BadParameter("there are more names than models", param_hint="--name")
    named: dict[str, str] = {}
    for index, source in enumerate(sources):
        usual = Path(source).stem if Path(source).is_file() else source
        name = given[index] if index < len(given) and given[index] else usual
        if name in named:
            raise BadParameter(f"two models are called {name!r}: give each its own", param_hint="--name")
        named[name] = source
    return named


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each response waits for an acknowledgement
    except OSError as error:
        raise access_error("listen on", f"{host}:{port}", error) from None
    return listener


def serve(
    models: Annotated[
        list[str],
        Argument(help="Files, folders or hub names. --set, --chat-template, --lora and --draft are for the first."),
    ],
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="QCANDLE_API_KEY", help="Require this key.")] = None,
    name: Annotated[
        list[str] | None, Option(help="A model's id in the API, once for each in order. Default: its file name.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let this site's pages use the server. May be repeated.")
    ] = None,
    context_length: Annotated[
        int | None, Option("--context-length", "-c", min=2, help=f"Default: the model's own, up to {USUAL_CONTEXT}.")
    ] = None,
    parallel: options.Parallel = 8,
    queue: Annotated[int, Option(min=0, help="Requests that may wait; more get 429.")] = 64,
    max_body_bytes: Annotated[int, Option(min=1, help="Larger requests get 413.")] = USUAL_BODY_BYTES,
    truncate: Annotated[bool, Option("--truncate", help="Cut overlong texts to embed or rerank.")] = False,
    quiet: options.Quiet = False,
    draft: options.Draft = None,
    speculate: options.Speculate = True,
    reasoning_format: options.ReasoningFormat = None,
    *,
    loading: options.Loading,
) -> None:
    """Serve a chat page, and the APIs of OpenAI and Anthropic."""
    try:
        import uvicorn

        from qcandle.server.app import create_app
    except ModuleNotFoundError as error:
        raise InputError(
            f'serving needs {error.name}: install qcandle with its extra, pip install ".[server]"'
        ) from None
    if api_key == "":
        raise InputError("the API key is empty")
    (first_name, first_source), *others = _by_name(models, name or []).items()
    settings = Settings(
        context_length=context_length,
        parallel=parallel,
        queue=queue,
        body_bytes=max_body_bytes,
        truncate=truncate,
        speculate=speculate,
        reasoning_format=reasoning_format,
        api_key=api_key,
        cors_origins=list(map(_origin, cors_origin or [])),
        logs_requests=not quiet,
    )
    listener = _listen(host, port)
    with console.Reporter(quiet=quiet) as progress:
        loaded = {first_name: loading.load(first_source, progress, draft)}
        unchanged = dataclasses.replace(loading, set_=None, chat_template=None, lora=None)
        loaded |= {other: unchanged.load(source, progress) for other, source in others}
        app = create_app(loaded, settings)
        progress.silence()
    if not quiet:
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        lengths = ", ".join(f"{settings.context_length_of(model)} for {key}" for key, model in loaded.items())
        console.notice(f"serving on {address}/v1, with contexts of {lengths}")
        console.notice(f"chat at {address}/")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn passes it on once the last request has ended
    uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False)).run([listener])
