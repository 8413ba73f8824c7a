"""`qcandle chat`"""

import os
import re
from pathlib import Path

from qcandle.cli import console, options
from qcandle.cli.chat import saving
from qcandle.cli.chat.conversation import Conversation
from qcandle.cli.chat.keyboard import Keyboard
from qcandle.errors import InputError, QcandleError

_HELP = {
    "/help": "Show this",
    "/bye": "Leave, as /exit and Ctrl-D do",
    "/clear": "Start over, as /reset does",
    "/system [TEXT]": 'Set the system message, or show it. /system "" removes it',
    "/save FILE": "Write the conversation as JSON",
    "/load FILE": "Go on with a saved one",
    "/retry": "Answer the last question again",
    '"""': "Begin and end a message of several lines",
    "//": "Begin a message with a slash",
    "Ctrl-C": "Stop an answer",
}
_ALIASES = {"/exit": "/bye", "/quit": "/bye", "/reset": "/clear", "/?": "/help"}
_NAMES = {usage.split()[0] for usage in _HELP if usage[1].isalpha()} | _ALIASES.keys()
_COMMAND = re.compile(r"\s*(/[A-Za-z?]+)(?:\s+(.*))?", re.DOTALL)  # neither /etc/hosts nor Qwen's /no_think is one


def _is_known_command(line: str) -> bool:
    found = _COMMAND.fullmatch(line)
    return found is not None and found[1].lower() in _NAMES


def _path(command: str, argument: str) -> Path:
    if not argument:
        raise InputError(f"{command} needs a file's name")
    return Path(os.path.expanduser(argument.strip("\"'")))


def _obey(command: str, argument: str, conversation: Conversation, report: console.Reporter) -> None:
    match _ALIASES.get(command, command):
        case "/bye":
            raise EOFError
        case "/help":
            console.write_table(list(_HELP.items()))
        case "/clear":
            conversation.clear()
        case "/system" if argument:
            conversation.system = None if argument == '""' else argument
        case "/system":
            console.write(f"{conversation.system or 'There is no system message.'}\n")
        case "/save":
            saving.save(_path(command, argument), conversation.messages)
            console.notice(f"saved {len(conversation.messages)} messages")
        case "/load":
            conversation.replace(saving.load(_path(command, argument)))
            console.notice(f"loaded {len(conversation.messages)} messages")
        case "/retry":
            conversation.retry(report)
        case _:
            console.notice(f"{command} is no command: /help lists them, and /{command} sends it to the model")


def chat(
    model: options.Model,
    system: options.System = None,
    context_length: options.ContextLength = None,
    quiet: options.Quiet = False,
    draft: options.Draft = None,
    *,
    generating: options.Generating,
    loading: options.Loading,
) -> None:
    """Talk with a model. Ctrl-C stops an answer, /help lists the commands, and /bye or Ctrl-D leaves."""
    keyboard = Keyboard(_is_known_command)
    with console.Reporter(quiet=quiet) as report:
        conversation = Conversation(loading.load(model, report, draft), system, context_length, generating.options())
        if keyboard.is_terminal:
            conversation.rehearse()
        report.clear()
        if keyboard.is_terminal and not quiet:
            console.notice("Ctrl-C stops an answer, /help lists the commands, and /bye or Ctrl-D leaves.")
        while True:
            try:
                text = keyboard.turn()
                if found := _COMMAND.fullmatch(text):
                    _obey(found[1].lower(), found[2] or "", conversation, report)
                elif text:
                    conversation.ask(re.sub("^//(?=[A-Za-z?])", "/", text), report)
            except EOFError:
                if keyboard.is_terminal:
                    console.write("\n")
                return
            except KeyboardInterrupt:
                console.write("\n")
            except BrokenPipeError:
                raise
            except (QcandleError, OSError, ValueError) as error:
                if not keyboard.is_terminal:
                    raise InputError(str(error)) from None
                console.notice(f"error: {error}")
