"""`qcandle pull`, `list` and `rm`"""

import time
from typing import Annotated

from typer import Argument

from qcandle.cli import console, options


def pull(
    models: Annotated[list[str], Argument(help="Hub names or addresses, such as owner/name:Q4_K_M.")],
    threads: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Fetch models, or their newest revisions, so that they run without a network."""
    from qcandle.cli.fingerprint import model_files
    from qcandle.convert.sources import resolve
    from qcandle.cores import thread_count

    for model in models:
        with console.Reporter(quiet=quiet) as progress:
            path = resolve(model, progress, thread_count(threads), refresh=True)
        path.stat()  # a local name that is not there
        console.write_table([(model, console.size(sum(file.stat().st_size for file in model_files(path))))])


def list_models(json: options.Json = False) -> None:
    """Show the models that have been fetched or converted."""
    from qcandle.convert.inventory import entries

    found = [(entry, time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.modified))) for entry in entries()]
    if json:
        console.write_json({"models": [{"name": e.name, "bytes": e.size, "modified": date} for e, date in found]})
    else:
        console.write_table(
            [("NAME", "SIZE", "MODIFIED"), *((e.name, console.size(e.size), date) for e, date in found)]
        )


def rm(models: Annotated[list[str], Argument(help="Names as `qcandle list` gives them.")]) -> None:
    """Remove models from the cache. Your own files and folders are never touched."""
    from qcandle.convert import inventory

    chosen = {entry.name: entry for model in models for entry in inventory.named(model)}
    for entry in chosen.values():
        console.write_table([(f"removed {entry.name}", f"{console.size(inventory.remove(entry))} freed")])
